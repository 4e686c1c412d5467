"""The time that the plugin and its checks add to sbatch."""

import json
import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ..report import Table
from ..runner import REPOSITORY, Bench

GOAL_MS = 10
STAGE = """: "${DATA:=/common/set}"
OUT=/pfs/alice/runs/$SLURM_JOB_ID/stage-NUMBER
MOUNTS=(--container-mounts "$DATA:/data:ro,/pfs/alice:/pfs/alice")
export HF_HOME=/pfs/alice/hf
mkdir -p "$OUT"
if [ -d "$OUT/last" ]; then
    RESUME="--load $OUT/last"
fi
srun --container-image=/pfs/image.sqsh "${MOUNTS[@]}" \\
    bash -c "python train.py --data /data --save $OUT $RESUME" 2>&1 | tee "$OUT/train.log"
"""


def measure(bodies: list[str], turns: int) -> list[list[float]]:
    printed = subprocess.check_output(
        [str(REPOSITORY / "tools/cluster.sh"), "python3", "/lab/bench/submit.py"],
        input=json.dumps([(body, turns) for body in bodies]).encode(),
        # Held jobs would pile up, and slow the controller down.
        env={**os.environ, "PROFILE": "release", "CONF": "MinJobAge=2"},
    )
    medians: list[list[float]] = json.loads(printed)
    return medians


def table(name: str, title: str, rows: dict[str, list[float]]) -> Table:
    columns = ["Script", "No plugin", "Checks off", "Checks on", "Added", "With `2>&1`"]
    made = Table(name, title, columns)
    for case, (bare, off, on, merged) in rows.items():
        verdict = "meets" if on - bare <= GOAL_MS else "misses"
        added = f"{on - bare:.1f} ({verdict} {GOAL_MS})"
        made.add(case, bare, off, on, added, f"{merged - bare:.1f}")
    return made


def made_up_scripts(bench: Bench) -> Table:
    bodies = {
        f"{3 + 10 * count:,} lines, {count} sruns": "".join(
            STAGE.replace("NUMBER", str(number)) for number in range(count)
        )
        for count in (0, 10, 30, 100)
    }
    medians = measure(list(bodies.values()), 20 * bench.rounds)
    title = "Median milliseconds of `sbatch --hold` on a throwaway cluster"
    return table("submission", title, dict(zip(bodies, medians)))


def given_scripts(bench: Bench, folder: Path) -> Table:
    """Their directives name another cluster's partitions, so only their bodies count."""
    texts = [file.read_text(errors="replace") for file in sorted(folder.iterdir())]
    bodies = [re.sub(r"(?m)^#SBATCH", "# SBATCH", text) for text in texts]
    timed = zip(measure(bodies, 5 * bench.rounds), bodies)
    ranked = sorted(timed, key=lambda pair: pair[0][2] - pair[0][0])
    rows = {}
    for rank, share in {"median": 0.5, "9th decile": 0.9, "slowest": 1}.items():
        medians, body = ranked[round(share * (len(ranked) - 1))]
        rows[f"The {rank}: {len(body.splitlines())} lines"] = medians
    title = f"The same for {len(ranked)} real scripts, ranked by the time added"
    return table("real-scripts", title, rows)


def run(bench: Bench) -> Iterator[Table]:
    yield made_up_scripts(bench)
    if folder := os.environ.get("SCRIPTS"):
        yield given_scripts(bench, Path(folder))
