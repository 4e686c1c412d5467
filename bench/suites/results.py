"""Stage-out to slowfs, beside the tools that a job script would end with."""

import shlex
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..cluster import NOW, QUIET, Cluster, cluster
from ..copying import rclone, xargs
from ..report import Table, against_goal
from ..runner import Bench, Run, call, files_in, measure, require_equal, touch_memory

GOAL = 2
SCALES = {"small": 0.25, "flat": 0.05, "large": 0.25, "one": 0.25}
SERVER = "/pfs/server"
SYSLOG = "/var/log/slurm/n1.syslog"


def stage_out(nodes: Cluster, data: Path, size: int) -> Run:
    """Its seconds run from the end of the script until the epilog says that the copy is whole."""
    nodes.output(f"{QUIET}; rm -rf {SERVER}; install -d -o alice {SERVER}")
    nodes.mount_slowfs(SERVER, "writable")
    touch_memory(3 * size)
    script = (
        f"cp -a /lab/{data.name} $SSTAGE_DIR/out; sync -f $SSTAGE_DIR; {NOW} >ended"
    )
    sbatch = f"sbatch -Q -o log --stage-out=out:/slow/copy --wrap {shlex.quote(script)}"
    # squeue would take a share of the cores, so syslog is what is watched.
    said = f"<(timeout 300 tail -s 0.01 -n +$((lines + 1)) -f {SYSLOG})"
    times = nodes.output(
        f"lines=$(wc -l <{SYSLOG}); cd /pfs/alice;"
        f" cluster-host run ctl alice {sbatch} >/dev/null;"
        f" grep -q 'copied .* out to' {said}; {NOW}; cat ended"
    )
    logged, ended = map(float, times.split())
    if nodes.output(f"diff -rq /lab/{data.name} {SERVER}/copy 2>&1 | head -1"):
        log = nodes.output("cat /pfs/alice/log")
        raise SystemExit(f"bench: the results are not at DEST: {log}")
    return Run(logged - ended, counts=nodes.slowfs_counters())


def by_peer(bench: Bench, data: Path, size: int, script: str) -> Run:
    """The server's files are in RAM, as in the cluster."""
    with tempfile.TemporaryDirectory(dir=bench.work) as server:
        call("mount", "-t", "tmpfs", "tmpfs", server)
        try:
            with bench.slowfs(Path(server), "delay_us=500,mbps=200,writable") as slowfs:
                touch_memory(2 * size)
                run = measure(script, source=data, copy=slowfs.path / "copy")
                run.counts = slowfs.counters()
            require_equal(data, Path(server, "copy"))
            return run
        finally:
            call("umount", "--lazy", server)


def run(bench: Bench) -> Iterator[Table]:
    tools = ["sstage", "xargs cp", "rclone"]
    title = "Seconds to copy results to slowfs, with the requests a file in brackets"
    table = Table("results", title, ["Data", *tools, "Best peer / sstage"])
    datasets = {kind: bench.dataset(kind, scale) for kind, scale in SCALES.items()}
    bench.work.chmod(0o755)
    with cluster(bench, "release", bench.work, nodes=1) as nodes:
        for kind, data in datasets.items():
            sizes = [path.stat().st_size for path in files_in(data)]
            files, peer = len(sizes), partial(by_peer, bench, data, sum(sizes))
            entrants = [
                partial(stage_out, nodes, data, sum(sizes)),
                partial(peer, xargs(min(32, files), files)),
                partial(peer, rclone(32, 16)),
            ]
            runs = bench.race(kind, dict(zip(tools, entrants, strict=True))).values()
            ours, *peers = (one.seconds for one in runs)
            cells = (
                f"{one.seconds:.2f} ({one.counts['round_trips'] / files:,.1f})"
                for one in runs
            )
            lead = against_goal(min(peers) / ours, GOAL)
            table.add(f"{kind} x {SCALES[kind]:g}", *cells, lead)
    yield table
