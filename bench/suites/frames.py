"""A tar.zst of many frames, which several cores can decode."""

from collections.abc import Iterator
from functools import partial

from ..report import Table, against_goal
from ..runner import Bench, call, measure
from .archives import GOAL, SSTAGE, TAR, text, unpack

TOOLS = {
    "sstage": SSTAGE,
    "tar -xf": TAR,
    "tar -I pzstd -xf": "mkdir {copy}; tar -I pzstd -xf {source}/a.tar.zst -C {copy}",
}


def run(bench: Bench) -> Iterator[Table]:
    data, packed = text(bench), bench.work / "frames"
    packed.mkdir()
    measure("tar -C {data} -c . | pzstd >{packed}/a.tar.zst", data=data, packed=packed)
    call("sync", "--file-system", packed)
    timed = partial(unpack, bench, data, packed, checked=set())
    runs = bench.race("frames", {tool: partial(timed, TOOLS[tool]) for tool in TOOLS})

    title = "Unpacking `text`, as pzstd packs it, from slowfs"
    columns = ["Tool", "Seconds", "CPU s", "slowfs CPU s", "Cores busy", "MB"]
    table = Table("frames", title, [*columns, "Tool / sstage"])
    for tool, one in runs.items():
        slowfs_cpu = one.counts["cpu_ms"] / 1000
        busy = (one.cpu_seconds + slowfs_cpu) / one.seconds
        lead = against_goal(one.seconds / runs["sstage"].seconds, GOAL)
        figures = (one.seconds, one.cpu_seconds, slowfs_cpu, busy, one.peak_mb)
        table.add(tool, *figures, "" if tool == "sstage" else lead)
    yield table
