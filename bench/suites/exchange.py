"""A job's nodes read the source once: against one node, each for itself, sbcast and plain TLS."""

import shutil
import sys
from collections.abc import Iterator
from functools import partial

from ..cluster import NOW, QUIET, Cluster, as_alice, cluster
from ..report import Table, against_goal, at_most
from ..runner import REPOSITORY, Bench, Run, call, files_in, touch_memory
from .scale import fill

NODES = 16
SCALES = {"small": 0.1, "one": 0.125}
SOURCE_MB_A_SECOND = 25
SLOWFS = f"delay_us=500,total_mbps={SOURCE_MB_A_SECOND},server=/pfs/server"
FILES = 2_000_000
SENT = "awk '/^ *n[0-9]+:/ { print $2 }' /proc/net/dev"
"""What each node has sent, as its port on the bridge counts it."""
LAB_IS_SHARED = 'volume = [{ path = "/lab", kind = "pfs" }]'

BY_SBCAST = {
    "one": "sbcast /slow/* /scratch/$SLURM_JOB_ID/data",
    "small": "tar cf /tmp/data.tar -C /slow .; sbcast /tmp/data.tar $SSTAGE_DIR/data.tar;"
    " srun tar xf $SSTAGE_DIR/data.tar --one-top-level=$SSTAGE_DIR/data",
}


def configure(nodes: Cluster, toml: str) -> None:
    nodes.output(f"echo '{toml}' >/etc/slurm/sstage.toml; {QUIET}")


def from_slowfs(nodes: Cluster, size: int, script: str, toml: str = "") -> Run:
    """Each node mounts the source afresh. `script` prints the time at which it has the data."""
    configure(nodes, f"enabled = true\n{toml}")
    mount = f"umount -q /slow || :; slowfs -o source=/lab,{SLOWFS} /slow"
    each = f"cluster-host run n$n root sh -c '{mount}' >/dev/null"
    nodes.output(f"rm -f /pfs/server; for n in $(seq {NODES}); do {each}; done")
    touch_memory(NODES * size)
    before = nodes.output(SENT).split()
    seconds = nodes.seconds(as_alice(script))
    sent = [
        int(now) - int(then) for now, then in zip(nodes.output(SENT).split(), before)
    ]
    stats = nodes.output("cluster-host run n1 root cat /slow/.slowfs-stats").split()
    counts = dict(zip(stats[::2], map(float, stats[1::2])))
    return Run(seconds, counts=counts | {"sent": max(sent)})


def staged(nodes: int) -> str:
    """Every node's copy is compared with the source, once all tasks have started."""
    task = f"{NOW}; sleep 1; diff -r /lab \\$SSTAGE_DIR/data >&2"
    options = "--storage-checks=off --stage-to-scratch=/slow:data"
    return f'srun -N{nodes} {options} sh -ec "{task}" 2>/dev/null'


def by_sbcast(kind: str) -> str:
    script = f"{BY_SBCAST[kind]}; {NOW} >took".replace("$", "\\$")
    job = f'$(sbatch --parsable --storage-checks=off -N{NODES} --wrap "set -e; srun true; {script}")'
    return f"rm -f took; job={job}; while squeue -h -j $job | grep -q .; do sleep 0.5; done; cat took"


def many_nodes(bench: Bench) -> Iterator[Table]:
    title = f"{NODES} nodes and a source that serves {SOURCE_MB_A_SECOND} MB/s in all"
    rows: dict[str, list[str | float]] = {}
    for kind, scale in SCALES.items():
        data = bench.dataset(kind, scale)
        size = sum(file.stat().st_size for file in files_in(data))
        with cluster(
            bench, "release", data, 20_000, nodes=NODES, own_networks=True
        ) as nodes:
            once = partial(from_slowfs, nodes, size)
            entrants = {
                "one": partial(once, staged(1)),
                "all": partial(once, staged(NODES)),
                "sbcast": partial(once, by_sbcast(kind)),
            }
            one, ours, sbcast = bench.race(kind, entrants).values()
            each = once(staged(NODES), "exchange.enabled = false")
        cells: dict[str, str | float] = {
            "Dataset, MB": size / 1e6,
            "One node, seconds": one.seconds,
            f"{NODES} nodes, seconds": ours.seconds,
            "Time, against one node's": at_most(ours.seconds / one.seconds, 1.5),
            "Bytes from the source, against one node's": at_most(
                ours.counts["bytes_read"] / one.counts["bytes_read"], 1.1
            ),
            "Requests to the source, against one node's": at_most(
                ours.counts["round_trips"] / one.counts["round_trips"], 1.5
            ),
            "What the busiest node sends, against the dataset": at_most(
                ours.counts["sent"] / size, 2
            ),
            "Lead over each node reading for itself": against_goal(
                each.seconds / ours.seconds, 8
            ),
            "Lead over sbcast (the tree: with tar and untar)": against_goal(
                sbcast.seconds / ours.seconds, 2 if kind == "small" else 1
            ),
            "What sbcast's busiest node sends": f"{sbcast.counts['sent'] / size:.2f}x",
        }
        for name, cell in cells.items():
            rows.setdefault(name, []).append(cell)
    table = Table(
        "exchange",
        title,
        ["", *(f"{kind} x {scale:g}" for kind, scale in SCALES.items())],
    )
    for name, row in rows.items():
        table.add(name, *row)
    yield table


def pair(bench: Bench) -> Table:
    lab = bench.work / "pair"
    shutil.copytree(bench.dataset("one", 0.5), lab)
    (file,) = files_in(lab)
    size, pem = file.stat().st_size, lab / "stream.pem"
    shutil.copy(REPOSITORY / "bench/tls_stream.py", lab)
    key = ["-newkey", "ed25519", "-nodes", "-keyout", str(pem), "-out", str(pem)]
    call("openssl", "req", "-x509", "-subj", "/CN=n2", *key)
    source = f"/lab/{file.relative_to(lab)}"

    def job(nodes: Cluster) -> Run:
        configure(nodes, LAB_IS_SHARED)
        touch_memory(2 * size)
        options = f"--storage-checks=off --stage-to-scratch={source}:data"
        srun = f'srun -N2 {options} sh -c "cmp {source} \\$SSTAGE_DIR/data" 2>&1'
        said = nodes.output(as_alice(srun)).split()
        return Run(float(said[said.index("s") - 1]))

    def stream(nodes: Cluster, out: str) -> Run:
        touch_memory(size)
        on = "cluster-host run {} root python3 /lab/tls_stream.py".format
        script = (
            f"{on('n1')} send n2 {source} & {on('n2')} receive /lab/stream.pem {out}"
        )
        seconds = nodes.output(f"{script}; cluster-host run n2 root rm -f /scratch/out")
        return Run(float(seconds))

    with cluster(bench, "release", lab, own_networks=True) as nodes:
        entrants = {
            "sstage": partial(job, nodes),
            "One TLS stream, file to file": partial(stream, nodes, "/scratch/out"),
            "One TLS stream, file to /dev/null": partial(stream, nodes, "/dev/null"),
        }
        runs = bench.race("pair", entrants)
    title = (
        f"Moving {size / 1e6:,.0f} MB between two nodes, from a source without a limit"
    )
    table = Table("exchange-pair", title, ["", "MB/s", "sstage against it"])
    for name, run in runs.items():
        ratio = against_goal(run.seconds / runs["sstage"].seconds, 0.5)
        table.add(name, size / 1e6 / run.seconds, "" if name == "sstage" else ratio)
    return table


def memory(bench: Bench) -> Table:
    files = int(FILES * bench.scale)
    peaks = "for p in $(pgrep -x 'exchange|prolog'); do echo $p $(grep -s -h -e ^Name -e ^VmHWM /proc/$p/status); done"
    job = as_alice(
        "srun -N2 --storage-checks=off --stage-to-scratch=/lab/tree true 2>&1"
    )
    with bench.disk(files + files // 100 + 1000) as source:
        fill(source / "tree", files, 1000)
        call("sync", "--file-system", source)
        with cluster(
            bench, "release", source, 2 * files + 1000, own_networks=True
        ) as nodes:
            configure(nodes, LAB_IS_SHARED)
            watch = (
                f"while kill -0 $! 2>/dev/null; do {peaks}; sleep 0.2; done >/tmp/peaks"
            )
            said = nodes.output(f"{job} & {watch}")
            most = "awk '$3 == \"{}\" {{ print $5 }}' /tmp/peaks | sort -n | tail -1".format
            worker, helper = (
                int(nodes.output(most(name))) * 1024 / 1e6
                for name in ["exchange", "prolog"]
            )
    if f"staged {files} files" not in said or "read more than once" in said:
        sys.exit(f"bench: the job said {said}")
    # A supervisor, and the helper of the barrier's task.
    total = worker + 2 * helper
    table = Table(
        "exchange-memory",
        "Staging empty files on two nodes",
        ["Files", "The worker's peak MB", "A node's peak MB"],
    )
    verdict = f"{total:.0f} ({'meets' if total < 200 else 'misses'} 200)"
    table.add(f"{files:,}", worker, verdict)
    return table


def run(bench: Bench) -> Iterator[Table]:
    yield from many_nodes(bench)
    yield pair(bench)
    yield memory(bench)
