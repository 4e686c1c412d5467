"""The parallel delete, which frees a job's scratch, beside `rm -rf`."""

import sys
from collections.abc import Iterator
from functools import partial

from ..copying import SSTAGE
from ..report import Table, against_goal
from ..runner import Bench, Run, call, measure

TOOLS = {"sstage": "{library} remove {disk} tree", "rm -rf": "rm -rf {disk}/tree"}


def delete(bench: Bench, script: str) -> Run:
    with bench.disk() as disk:
        data = bench.dataset("tiny", 0.5)
        measure(SSTAGE, sstage=bench.sstage, source=data, copy=disk / "tree")
        call("sync", "--file-system", disk)
        run = measure(script, library=bench.library, disk=disk)
        if (disk / "tree").exists():
            sys.exit(f"bench: this left the tree behind: {script}")
        return run


def run(bench: Bench) -> Iterator[Table]:
    title = f"Deleting {100_000 * bench.scale:,.0f} files of 1 KB from ext4"
    table = Table("delete", title, ["Tool", "Seconds", "CPU s", "MB", "rm -rf / tool"])
    runs = bench.race(
        "delete", {tool: partial(delete, bench, how) for tool, how in TOOLS.items()}
    )
    for tool, result in runs.items():
        lead = (
            against_goal(runs["rm -rf"].seconds / result.seconds, 2)
            if tool == "sstage"
            else ""
        )
        table.add(tool, result.seconds, result.cpu_seconds, result.peak_mb, lead)
    yield table
