"""Copies from slowfs, the model of shared storage."""

import os
from collections.abc import Iterator
from functools import partial

from ..copying import CP, RSYNC, SSTAGE, Case, rclone, xargs
from ..report import Table, against_goal
from ..runner import REPOSITORY, Bench, Run, call

GOALS = {"small": 2, "flat": 2, "env": 3, "large": 2.5, "one": 5}
MODEL = "delay_us=500,mbps=200"
RANGE = 16 << 20
SERIAL_SHARE = 0.1
"""Tools with one request in flight take time in proportion to the data, so they get a sample."""


def read_only(case: Case) -> Run:
    program, ranges = case.bench.work / "read_only", case.bench.work / "ranges"
    if not program.exists():
        call("cc", "-O2", "-pthread", "-o", program, REPOSITORY / "bench/read_only.c")
    with ranges.open("w") as out:
        for path in case.files:
            size = path.stat().st_size
            for offset in range(0, max(size, 1), RANGE):
                print(
                    offset,
                    min(RANGE, size - offset),
                    path.relative_to(case.data),
                    file=out,
                )
    return case.run("cd {source}; {program} <{ranges}", program=program, ranges=ranges)


def run(bench: Bench) -> Iterator[Table]:
    tools = ["sstage", "xargs cp", "rclone", "cp -a", "rsync", "only reading"]
    times = Table(
        "shared", "Seconds to copy from slowfs", ["Data", *tools, "Best peer / sstage"]
    )
    costs = Table(
        "shared-costs",
        "What those copies by sstage cost",
        [
            "Data",
            "Requests a file",
            "Most in flight",
            "MB",
            "Own CPU s",
            "Kernel CPU s",
            "slowfs CPU s",
            "Cores busy",
            "Lead with no idle core",
        ],
    )
    for kind, goal in GOALS.items():
        case = Case(bench, bench.dataset(kind), MODEL)
        files = len(case.files)
        runs = bench.race(
            kind,
            {
                "sstage": partial(case.run, SSTAGE),
                "xargs cp": partial(case.run, xargs(min(32, files), files)),
                "rclone": partial(case.run, rclone(32, 16)),
                "only reading": partial(read_only, case),
            },
        )
        seconds = {tool: result.seconds for tool, result in runs.items()}
        sample = Case(bench, bench.dataset(kind, SERIAL_SHARE), MODEL)
        factor = files / len(sample.files) if files > 4 else 1 / SERIAL_SHARE
        for tool, script in {"cp -a": CP, "rsync": RSYNC}.items():
            seconds[tool] = sample.run(script).seconds * factor

        ours = runs["sstage"]
        best_peer = min(seconds[tool] for tool in tools[1:-1])
        lead = against_goal(best_peer / ours.seconds, goal)
        times.add(kind, *(seconds[tool] for tool in tools), lead)
        times.chart[kind] = {tool: seconds[tool] for tool in tools[:-1]}
        slowfs_cpu = ours.counts["cpu_ms"] / 1000
        all_cpu = ours.cpu_seconds + slowfs_cpu
        costs.add(
            kind,
            ours.counts["round_trips"] / files,
            f"{ours.counts['peak_in_flight']:.0f}",
            ours.peak_mb,
            ours.cpu_seconds - ours.kernel_seconds,
            ours.kernel_seconds,
            slowfs_cpu,
            all_cpu / ours.seconds,
            against_goal(best_peer * len(os.sched_getaffinity(0)) / all_cpu, goal),
        )
    yield times
    yield costs
