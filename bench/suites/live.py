"""The flag `live`: how long a program pauses to save, and how long its job is COMPLETING."""

import shlex
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from ..cluster import NOW, QUIET, Cluster, cluster
from ..report import Table, against_goal, verdict
from ..runner import Bench, Run, touch_memory

NODES, SAVES, SECONDS_APART = 2, 3, 4
SHARD_BYTES = 256 << 20
SERVER = "/pfs/server"
SCRATCH = "$SSTAGE_DIR/ckpt"
LIVE = "--stage-out=ckpt:/slow/run:resume+live"
UNTIL_HOME = (
    f"for _ in $(seq 600); do grep -qsx step_{SAVES} {SERVER}/run/latest && break;"
    " sleep 0.1; done"
)


@dataclass
class Way:
    option: str
    folder: str
    afterwards: str = ":"


STRAIGHT = Way("", "/slow/run")
AT_THE_END = Way("--stage-out=ckpt:/slow/run:merge", SCRATCH)
ALREADY_HOME = Way(LIVE, SCRATCH, UNTIL_HOME)


def shard_bytes(bench: Bench) -> int:
    """A whole number of the program's blocks."""
    return max(1, int(SHARD_BYTES * bench.scale) >> 22) << 22


def job(bench: Bench, nodes: Cluster, way: Way, flags: str = "") -> Run:
    """Its seconds run from the end of the script until the job has left the queue."""
    size = shard_bytes(bench)
    empty = f"rm -rf {SERVER} /pfs/barriers; install -d -o alice {SERVER} /pfs/barriers"
    nodes.output(f"{QUIET}; {empty}")
    nodes.mount_slowfs(SERVER, "writable")
    touch_memory(3 * NODES * SAVES * size)
    script = (
        f"srun python3 /lab/bench/saving.py {way.folder} --bytes {size} --saves {SAVES}"
        f" --every {SECONDS_APART} --barriers /pfs/barriers {flags} >pauses;"
        f" {way.afterwards}; {NOW} >ended"
    )
    sbatch = f"sbatch -Q -N{NODES} {way.option} --wrap {shlex.quote(script)}"
    # squeue would take a share of the cores, so it is not asked until the script ends.
    gone, ended, *pauses = map(
        float,
        nodes.output(
            f"cd /pfs/alice; rm -f ended; cluster-host run ctl alice {sbatch} >/dev/null;"
            " for _ in $(seq 6000); do test -e ended && break; sleep 0.05; done;"
            f' while [ -n "$(squeue -h)" ]; do sleep 0.02; done; {NOW}; cat ended pauses'
        ).split(),
    )
    whole = f"find {SERVER}/run -name 'rank-*.bin' -size {size}c | wc -l"
    if len(pauses) != SAVES or int(nodes.output(whole)) != NODES * SAVES:
        log = nodes.output("cat /pfs/alice/slurm-*.out")
        raise SystemExit(f"bench: not every save is at DEST: {log[-1000:]}")
    counts = {"pause": statistics.median(pauses), "longest": max(pauses)}
    return Run(gone - ended, counts=counts)


def run(bench: Bench) -> Iterator[Table]:
    with cluster(bench, "release", nodes=NODES) as nodes:
        nodes.output("""echo 'scratch.live_interval = "1s"' >/etc/slurm/sstage.toml""")
        once = partial(job, bench, nodes)
        runs = bench.race(
            "live",
            {
                "straight": partial(once, STRAIGHT),
                "straight, fsync": partial(once, STRAIGHT, "--fsync"),
                "at the end": partial(once, AT_THE_END),
                "home": partial(once, ALREADY_HOME),
                "home, fsync": partial(once, ALREADY_HOME, "--fsync"),
                "just saved": partial(once, Way(LIVE, SCRATCH)),
            },
        )

    saves = f"{SAVES} saves of {shard_bytes(bench) >> 20} MiB on each of {NODES} nodes"
    columns = ["Saving", "Median", "Longest", "Straight / this"]
    pauses = Table("live-pause", f"Seconds of pause for each of {saves}", columns)
    for label, name, peer in [
        ("Straight to slowfs", "straight", None),
        ("To scratch, with `live`", "home", "straight"),
        ("To scratch, without `live`", "at the end", "straight"),
        ("Straight to slowfs, with fsync", "straight, fsync", None),
        ("To scratch, with `live` and fsync", "home, fsync", "straight, fsync"),
    ]:
        counts = runs[name].counts
        lead = (
            against_goal(runs[peer].counts["pause"] / counts["pause"], 5)
            if peer
            else ""
        )
        pauses.add(label, counts["pause"], counts["longest"], lead)
    yield pauses

    columns = ["The job", "Seconds", "Without `live` / this"]
    ends = Table("live-completing", f"Seconds in COMPLETING after {saves}", columns)
    without, home = runs["at the end"].seconds, runs["home"].seconds
    just_saved = runs["just saved"].seconds
    ends.add(
        "Has `live`, and its last save is home",
        verdict(home, 2, "s"),
        f"{without / home:.1f}x",
    )
    ends.add(
        "Has `live`, and ends as it saves", just_saved, f"{without / just_saved:.1f}x"
    )
    ends.add("Stages out without `live`", without, "")
    ends.add("Saves straight to slowfs", runs["straight"].seconds, "")
    yield ends
