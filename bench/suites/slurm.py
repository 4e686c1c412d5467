"""What going through Slurm adds: for a job that asks for nothing, and for one that stages."""

import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..cluster import NOW, as_alice, cluster
from ..report import Table
from ..runner import Bench, Run

JOBS_A_ROUND = 15


def verdict(added: float, goal: float, unit: str) -> str:
    return (
        f"{added:.2f} {unit} ({'meets' if added <= goal else 'misses'} {goal:g} {unit})"
    )


def asking_nothing(bench: Bench) -> Table:
    title = "Milliseconds for a job that asks for nothing"
    table = Table(
        "idle-job", title, ["From the command until", "No plugin", "sstage", "Added"]
    )
    cases = {
        "srun's task starts": f"srun {NOW}",
        "srun's tasks start on two nodes": f"srun -N2 {NOW}",
        "sbatch returns": f"sbatch -Q --hold --wrap true; {NOW}; scancel --me",
    }
    with cluster(bench, "none") as without, cluster(bench, "release") as with_plugin:
        for case, script in cases.items():
            jobs = range(JOBS_A_ROUND * bench.rounds)
            pairs = [
                (
                    without.seconds(as_alice(script)),
                    with_plugin.seconds(as_alice(script)),
                )
                for _ in jobs
            ]
            plain, ours = (1000 * statistics.median(times) for times in zip(*pairs))
            table.add(case, plain, ours, verdict(ours - plain, 20, "ms"))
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
