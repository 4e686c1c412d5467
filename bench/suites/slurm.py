"""What going through Slurm adds to a copy."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..cluster import NOW, as_alice, cluster
from ..report import Table, verdict
from ..runner import Bench, Run


def run(bench: Bench) -> Iterator[Table]:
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
    yield table
