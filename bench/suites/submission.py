"""The time that the plugin and its checks add to sbatch."""

import json
import os
import subprocess
from collections.abc import Iterator

from ..report import Table
from ..runner import REPOSITORY, Bench

GOAL_MS = 10


def run(bench: Bench) -> Iterator[Table]:
    command = ["python3", "/lab/bench/submit.py", str(20 * bench.rounds)]
    printed = subprocess.check_output(
        [str(REPOSITORY / "tools/cluster.sh"), *command],
        env={**os.environ, "PROFILE": "release"},
    )
    title = "Median milliseconds of `sbatch --test-only` on a throwaway cluster"
    table = Table(
        "submission", title, ["Script", "No plugin", "Checks off", "Checks on", "Added"]
    )
    for case, (bare, off, on) in json.loads(printed).items():
        verdict = "meets" if on - bare <= GOAL_MS else "misses"
        table.add(case, bare, off, on, f"{on - bare:.1f} ({verdict} {GOAL_MS})")
    yield table
