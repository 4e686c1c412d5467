"""What the plugin costs a job that asks for nothing."""

import os
import statistics
from collections.abc import Iterator

from ..cluster import NOW, as_alice, cluster
from ..report import Table, verdict
from ..runner import REPOSITORY, Bench, call

JOBS_A_ROUND = 15
GOAL_MS = 7


def run(bench: Bench) -> Iterator[Table]:
    title = "Milliseconds for a job that asks for nothing"
    columns = ["No plugin", "Empty plugin", "sstage", "Beyond the empty one"]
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
            table.add(case, plain, empty, ours, verdict(ours - empty, GOAL_MS, "ms"))
    yield table
