"""Times submissions inside a throwaway cluster, and prints each case's medians as JSON."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

HEAD = """#!/bin/bash
#SBATCH --nodes=2 --output=/pfs/alice/%x-%j.out
#SBATCH --stage-to-scratch=/common/set
"""
STAGE = """: "${DATA:=/common/set}"
OUT=/pfs/alice/runs/$SLURM_JOB_ID/stage-@
MOUNTS=(--container-mounts "$DATA:/data:ro,/pfs/alice:/pfs/alice")
export HF_HOME=/pfs/alice/hf
mkdir -p "$OUT"
if [ -d "$OUT/last" ]; then
    RESUME="--load $OUT/last"
fi
srun --container-image=/pfs/image.sqsh "${MOUNTS[@]}" \\
    bash -c "python train.py --data /data --save $OUT $RESUME" 2>&1 | tee "$OUT/train.log"
"""


def milliseconds(arguments: list[str], environment: dict[str, str]) -> float:
    began = time.monotonic()
    done = subprocess.run(
        ["sbatch", "--test-only", *arguments],
        env=environment,
        check=True,
        capture_output=True,
    )
    taken = time.monotonic() - began
    if b"sstage" in done.stderr:
        sys.exit(done.stderr.decode())
    return taken * 1000


def main() -> None:
    os.chdir("/pfs/alice")
    Path("/common/set").mkdir()
    Path("/pfs/image.sqsh").touch()
    volumes = "{ path = '/pfs', kind = 'pfs' }, { path = '/common', kind = 'dataset' }"
    Path("/etc/slurm/sstage.toml").write_text(f"volume = [{volumes}]")
    Path("bare.conf").write_text(
        Path("/etc/slurm/slurm.conf")
        .read_text()
        .replace("/etc/slurm/plugstack.conf", "/dev/null")
    )
    results = {}
    for stages in (0, 10, 100):
        body = "".join(STAGE.replace("stage-@", f"stage-{n}") for n in range(stages))
        Path("job.sh").write_text(HEAD + body)
        Path("bare.sh").write_text(HEAD.replace("#SBATCH --stage", "# --stage") + body)
        entrants = [
            (["bare.sh"], {**os.environ, "SLURM_CONF": "/pfs/alice/bare.conf"}),
            (["--storage-checks=off", "job.sh"], dict(os.environ)),
            (["job.sh"], dict(os.environ)),
        ]
        rounds = [
            [milliseconds(*one) for one in entrants] for _ in range(int(sys.argv[1]))
        ]
        lines = (HEAD + body).count("\n")
        results[f"{lines} lines, {stages} sruns"] = list(
            map(statistics.median, zip(*rounds))
        )
    print(json.dumps(results))


main()
