"""Files that a job names one by one, beside a glob that matches the same."""

import re
from collections.abc import Iterator
from functools import partial

from ..cluster import NOW, Cluster, as_alice, cluster
from ..report import Table, at_most
from ..runner import Bench, Run, files_in

FILES = 200
JOBS_A_ROUND = 3
GOAL = 3


def job(nodes: Cluster, entries: str, files: int) -> Run:
    """Its seconds run from the command until the task starts."""
    nodes.mount_slowfs("/lab")
    srun = as_alice(f'srun -w n1 "--stage-to-scratch={entries}" {NOW} 2>&1')
    said = nodes.output(f"{NOW}; {srun}")
    copy = re.search(rf"staged {files} files?.*? in ([0-9.]+) s", said)
    if not copy:
        raise SystemExit(f"bench: the job did not stage {files} files: {said}")
    began, started = re.findall(r"\b\d{10}\.\d{9}\b", said)
    counts = nodes.slowfs_counters() | {"copy": float(copy[1])}
    return Run(float(started) - float(began), counts=counts)


def run(bench: Bench) -> Iterator[Table]:
    data = bench.dataset("flat", FILES / 20_000)
    names = sorted(path.name for path in files_in(data))
    ways = {
        "By a glob": "/slow/*.bin",
        "One by one": ",".join(f"/slow/{name}" for name in names),
    }
    with cluster(bench, "release", data, nodes=1) as nodes:
        jobs = {way: partial(job, nodes, ways[way], len(names)) for way in ways}
        runs = bench.race("entries", jobs, JOBS_A_ROUND)

    title = f"Staging {len(names)} files of `flat` from slowfs at 0.5 ms"
    columns = ["Named", "Seconds until the task", "Seconds of copy", "Requests a file"]
    table = Table("entries", title, columns)
    for way, one in runs.items():
        requests = one.counts["round_trips"] / len(names)
        table.add(way, one.seconds, one.counts["copy"], requests)
    glob, named = runs.values()
    table.add(
        "One by one / glob",
        at_most(named.seconds / glob.seconds, GOAL),
        at_most(named.counts["copy"] / glob.counts["copy"], GOAL),
        "",
    )
    yield table
