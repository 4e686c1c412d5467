"""What going through Slurm adds: for a job that asks for nothing, and for one that stages."""

import os
import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..cluster import NOW, as_alice, cluster
from ..report import Table
from ..runner import REPOSITORY, Bench, Run, call

JOBS_A_ROUND = 15


def verdict(added: float, goal: float, unit: str) -> str:
    return (
        f"{added:.2f} {unit} ({'meets' if added <= goal else 'misses'} {goal:g} {unit})"
    )


def asking_nothing(bench: Bench) -> Table:
    title = "Milliseconds for a job that asks for nothing"
    columns = ["No plugin", "Empty plugin", "sstage", "Added", "Beyond the empty one"]
    table = Table("idle-job", title, ["From the command until", *columns])
    folder = bench.work / "empty-plugin"
    folder.mkdir()
    headers = os.environ.get("SLURM_INCLUDE") or "/usr/include"
    source = REPOSITORY / "bench/empty_plugin.c"
    call("cc", "-shared", "-fPIC", "-I", headers, "-o", folder / "empty.so", source)
    cases = {
        "srun's task starts": f"srun {NOW}",
        "srun's tasks start on two nodes": f"srun -N2 {NOW}",
        "sbatch returns": f"sbatch -Q --hold --wrap true; {NOW}; scancel --me",
    }
    with (
        cluster(bench, "none") as without,
        cluster(
            bench, "none", folder, plugstack="required /lab/empty.so"
        ) as with_empty,
        cluster(bench, "release") as with_ours,
    ):
        for case, script in cases.items():
            turns = [
                [
                    one.seconds(as_alice(script))
                    for one in (without, with_empty, with_ours)
                ]
                for _ in range(JOBS_A_ROUND * bench.rounds)
            ]
            plain, empty, ours = (
                1000 * statistics.median(times) for times in zip(*turns)
            )
            table.add(
                case, plain, empty, ours, verdict(ours - plain, 20, "ms"), ours - empty
            )
    return table


def staging(bench: Bench) -> Table:
    title = "Seconds until two nodes have their data, from slowfs at 0.5 ms"
    table = Table(
        "through-slurm", title, ["Data", "sstage copy on each", "srun -N2", "Added"]
    )
    copy = f"sstage copy /slow /scratch/mine/data 2>/dev/null; {NOW}"
    bare = f"{as_alice(copy, 'n1')} & {as_alice(copy, 'n2')}; wait $!"
    job = as_alice(f"srun -N2 --stage-to-scratch=/slow {NOW} 2>/dev/null")
    prepare = (
        "slowfs -o source=/lab,delay_us=500,mbps=200 /slow; for node in n1 n2; do "
        f"cluster-host run $node root install -d -o alice /scratch/mine; done; {NOW}"
    )

    def once(data: Path, script: str) -> Run:
        with cluster(bench, "release", data) as nodes:
            nodes.output(prepare)
            return Run(nodes.seconds(script))

    for kind in ["small", "large"]:
        data = bench.dataset(kind, 0.25)
        entrants = {"bare": partial(once, data, bare), "job": partial(once, data, job)}
        alone, through = (
            result.seconds for result in bench.race(kind, entrants).values()
        )
        table.add(f"{kind} x 0.25", alone, through, verdict(through - alone, 1, "s"))
    return table


def run(bench: Bench) -> Iterator[Table]:
    yield asking_nothing(bench)
    yield staging(bench)
