"""What going through Slurm adds: for a job that asks for nothing, and for one that stages."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from ..report import Table
from ..runner import REPOSITORY, Bench, Run

JOBS_A_ROUND = 15
NOW = "date +%s.%N"
IDLE = 'while [ -n "$(squeue -h)" ]; do sleep 0.05; done; sleep 0.1'

Timer = Callable[[str], float]


@contextmanager
def cluster(bench: Bench, profile: str, data: Path = REPOSITORY) -> Iterator[Timer]:
    """Gives a function that runs a script, and returns the seconds to the last time it prints."""
    settings = {
        "PROFILE": profile,
        "LAB": str(data),
        "TOOLS": str(bench.target / "tools"),
        "DISKS": str(bench.work),
        "SCRATCH": "ext4:16G:500000",
        "SETUP": "mkdir /slow",
    }
    command = [str(REPOSITORY / "tools/cluster.sh"), "bash", "-e"]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command,
        env=os.environ | settings,
        stdin=pipe,
        stdout=pipe,
        text=True,
        bufsize=1,
    ) as shell:

        def seconds(script: str) -> float:
            assert shell.stdin and shell.stdout
            print(
                f"times=$(exec </dev/null; {NOW}; {script}); {IDLE}", file=shell.stdin
            )
            print("echo $times", file=shell.stdin)
            times = sorted(map(float, shell.stdout.readline().split()))
            if len(times) < 2:
                sys.exit(f"bench: this failed in the cluster: {script}")
            return times[-1] - times[0]

        yield seconds


def as_alice(script: str, host: str = "ctl") -> str:
    return f"cluster-host run {host} alice sh -ec '{script}'"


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
                (without(as_alice(script)), with_plugin(as_alice(script))) for _ in jobs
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
        with cluster(bench, "release", data) as seconds:
            seconds(prepare)
            return Run(seconds(script))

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
