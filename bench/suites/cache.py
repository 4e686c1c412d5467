"""The cache, through Slurm, with slowfs's counters as proof of what was read."""

import re
import statistics
from collections.abc import Iterator

from ..cluster import QUIET, Cluster, as_alice, cluster
from ..report import Table, against_goal, at_most
from ..runner import Bench, files_in

CONFIG = """
[[volume]]
path = "/frozen"
kind = "dataset"
immutable = true
"""


def mount(node: Cluster, source: str, at: str) -> None:
    """Afresh, so that the kernel has nothing cached and the counters are at zero."""
    options = f"source={source},delay_us=500,mbps=200"
    node.output(f"mkdir -p {at}; umount -q {at} || true; slowfs -o {options} {at}")


def stage(
    node: Cluster, source: str, at: str, jobs: int = 1
) -> tuple[float, dict[str, float]]:
    """The seconds in the first job's summary line, and the counters."""
    node.output(QUIET)
    mount(node, source, at)
    job = f"srun -w n1 --stage-to-scratch={at}::cache true 2>&1"
    said = node.output(as_alice(f"{job} & " * jobs + "wait"))
    times = re.findall(r"staged .*? in ([0-9.]+) s", said)
    if len(times) != jobs:
        raise SystemExit(f"bench: not every job staged its data: {said}")
    node.output("cluster-host run n1 root sync -f /scratch")
    return float(times[0]), node.slowfs_counters(at)


def run(bench: Bench) -> Iterator[Table]:
    title = "The cache on one node, from slowfs at 0.5 ms"
    table = Table(
        "cache", title, ["Case", "Seconds", "Bytes read", "Requests a file", "Result"]
    )
    data = bench.dataset("tiny")
    sizes = [path.stat().st_size for path in files_in(data)]

    def add(case: str, seconds: float, counts: dict[str, float], result: str) -> None:
        requests = counts["round_trips"] / len(sizes)
        table.add(case, seconds, f"{counts['bytes_read']:,.0f}", requests, result)

    def median(
        source: str, at: str, before: str = ":"
    ) -> tuple[float, dict[str, float]]:
        runs = []
        for _ in range(bench.rounds):
            node.output(before)
            runs.append(stage(node, source, at))
        return statistics.median(seconds for seconds, _ in runs), runs[-1][1]

    with cluster(bench, "release", data, inodes=1_000_000) as node:
        node.output(f"echo '{CONFIG}' >/etc/slurm/sstage.toml; cp -a /lab /common/set")
        cold, counts = stage(node, "/common/set", "/slow")
        add(f"cold, {len(sizes):,} files", cold, counts, "")
        warm, counts = median("/common/set", "/slow")
        add("warm and unchanged", warm, counts, against_goal(cold / warm, 3))

        change = "head -c 1000 /dev/urandom >/common/set/d00000/f00000000"
        seconds, counts = median("/common/set", "/slow", change)
        against_warm = at_most(seconds / warm, 1.2)
        add("one file of 1,000 bytes changed", seconds, counts, against_warm)

        seconds, counts = stage(node, "/common/set", "/frozen", jobs=8)
        times_read = counts["bytes_read"] / sum(sizes)
        add("eight jobs at once, cold", seconds, counts, f"read {times_read:.2f} times")
        seconds, counts = median("/common/set", "/frozen")
        add(
            "warm, immutable",
            seconds,
            counts,
            f"{'meets' if seconds < 0.1 else 'misses'} 0.1 s",
        )
    yield table
