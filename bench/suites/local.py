"""Copies from a warm local disk to another."""

import os
from collections.abc import Iterator
from functools import partial

from ..copying import CP, RSYNC, SSTAGE, Case, rclone, xargs
from ..report import Table, against_goal
from ..runner import Bench

SHARES = {"small": 0.25, "flat": 1, "env": 1, "large": 0.25, "one": 0.25}


def run(bench: Bench) -> Iterator[Table]:
    tools = ["sstage", "xargs cp", "rclone", "cp -a", "rsync"]
    title = "Seconds to copy from a warm local disk"
    table = Table("local", title, ["Data", *tools, "Best peer / sstage"])
    cores = len(os.sched_getaffinity(0))
    for kind, share in SHARES.items():
        case = Case(bench, bench.dataset(kind, share), None)
        scripts = [
            SSTAGE,
            xargs(cores, len(case.files)),
            rclone(2 * cores, cores),
            CP,
            RSYNC,
        ]
        entrants = {
            tool: partial(case.run, script) for tool, script in zip(tools, scripts)
        }
        ours, *peers = (
            result.seconds for result in bench.race(kind, entrants).values()
        )
        label = kind if share == 1 else f"{kind} x {share}"
        table.add(label, ours, *peers, against_goal(min(peers) / ours, 1))
    yield table
