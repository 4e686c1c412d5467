"""How long the worker epilog keeps a node out of service, whatever the job left."""

from collections.abc import Iterator

from ..cluster import NOW, cluster
from ..report import Table
from ..runner import Bench

HELPER = (
    "cluster-host run n1 root env SLURM_JOB_ID=999 SLURM_JOB_UID=2001 SLURM_JOB_GID=2001"
    " /usr/libexec/sstage"
)


def run(bench: Bench) -> Iterator[Table]:
    title = "Seconds until the worker epilog returns, and until the files are gone"
    table = Table("epilog", title, ["The job left", "Returns", "Gone"])
    with cluster(bench, "release", inodes=1_200_000) as node:
        for place, count in [
            ("/scratch/999", 0),
            ("/scratch/999", 1_000_000),
            ("/tmp", 100_000),
        ]:
            files = int(count * bench.scale)
            fill = 'mkdir "d$d"; (cd "d$d"; seq 1000 | xargs touch)'
            script = f"cd {place}; for d in $(seq {files // 1000}); do {fill}; done"
            node.output(f"{HELPER}/prolog; cluster-host run n1 alice sh -ec '{script}'")
            busy = "cluster-host run n1 root pgrep -x epilog >/dev/null"
            wait = f"while {busy}; do sleep 0.05; done"
            began, returned, gone = map(
                float,
                node.output(f"{NOW}; {HELPER}/epilog; {NOW}; {wait}; {NOW}").split(),
            )
            left = node.output(
                "cluster-host run n1 root find /scratch /tmp -user alice"
            )
            if left:
                raise SystemExit(f"bench: the epilog left {left[:200]}")
            table.add(
                f"{files:,} files in {place.removesuffix('/999')}",
                returned - began,
                gone - began,
            )
    yield table
