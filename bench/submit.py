"""Times submissions inside a throwaway cluster, and prints each script's medians as JSON."""

import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

DIRECTIVES = """#!/bin/bash
#SBATCH --nodes=2 --output=/pfs/alice/%x-%j.out
"""
STAGING = "#SBATCH --stage-to-scratch=/common/set\n"


def milliseconds(arguments: list[str], variables: dict[str, str], errors: int) -> float:
    environment = {**os.environ, **variables}
    began = time.monotonic()
    subprocess.run(
        ["sbatch", "--hold", *arguments],
        env=environment,
        check=True,
        stdout=subprocess.PIPE,
        stderr=errors,
    )
    return (time.monotonic() - began) * 1000


def medians(body: bytes, turns: int) -> list[float]:
    """With no plugin, the checks off, the checks on, and those with `2>&1`."""
    Path("job.sh").write_bytes((DIRECTIVES + STAGING).encode() + body)
    Path("bare.sh").write_bytes(DIRECTIVES.encode() + body)
    entrants = [
        (["bare.sh"], {"SLURM_CONF": "/pfs/alice/bare.conf"}, subprocess.PIPE),
        (["--storage-checks=off", "job.sh"], {}, subprocess.PIPE),
        (["job.sh"], {}, subprocess.PIPE),
        (["job.sh"], {}, subprocess.STDOUT),
    ]
    said = subprocess.check_output(
        ["sbatch", "--hold", "job.sh"], stderr=subprocess.STDOUT
    )
    if b"gave up" in said or b"was not checked" in said:
        sys.exit(said.decode())
    taken = [[milliseconds(*one) for one in entrants] for _ in range(turns)]
    subprocess.run(["scancel", "--me"], check=True)
    return list(map(statistics.median, zip(*taken)))


def main() -> None:
    """Standard input gives each script's body and number of turns."""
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
    cases = json.load(sys.stdin)
    print(json.dumps([medians(body.encode(), turns) for body, turns in cases]))


main()
