"""The flag `background`: how soon a job starts, and how soon it ends."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..cluster import NOW, Cluster, as_alice, cluster
from ..report import Table, against_goal, verdict
from ..runner import REPOSITORY, Bench, Run, call, touch_memory

SRUN = "srun -w n1 --storage-checks=off"


def job(nodes: Cluster, data: Path, script: str) -> Run:
    nodes.mount_slowfs(f"/lab/{data.name}")
    return Run(nodes.seconds(as_alice(f"{script} 2>/dev/null")))


def first_task(bench: Bench, nodes: Cluster) -> Table:
    columns = ["Files", "A plain job", "With `background`", "Added"]
    table = Table(
        "background-start",
        "Seconds until the first task, from slowfs at 0.5 ms",
        columns,
    )
    for files in [1000, 200_000]:
        once = partial(job, nodes, bench.dataset("tiny", files / 200_000))
        entrants = {
            "plain": partial(once, f"{SRUN} {NOW}"),
            "background": partial(
                once, f"{SRUN} --stage-to-scratch=/slow::background {NOW}"
            ),
        }
        plain, ours = (
            run.seconds for run in bench.race(f"{files} files", entrants).values()
        )
        table.add(
            f"{files * bench.scale:,.0f}", plain, ours, verdict(ours - plain, 1, "s")
        )
    return table


def epochs(bench: Bench, nodes: Cluster) -> Table:
    data = bench.dataset("small")
    call(REPOSITORY / "tools/loaders.sh", bench.target / "loaders")
    shutil.copytree(bench.target / "loaders", bench.work / "loaders")
    shutil.copy(REPOSITORY / "bench/epochs.py", bench.work / "loaders")
    names = f"cd /lab/{data.name}; find . -type f >/pfs/names"
    nodes.output(
        f"cp -r /lab/loaders /pfs; python3 -m compileall -q /pfs/loaders >/dev/null || :; {names}"
    )

    def train(flags: str | None) -> Run:
        touch_memory(int(1.2e9 * bench.scale))
        option, top = (
            ("", "/slow")
            if flags is None
            else (f"--stage-to-scratch=/slow:data:{flags}", "\\$SSTAGE_DIR/data")
        )
        task = f"python3 /pfs/loaders/epochs.py {top} /pfs/names; {NOW}"
        return job(nodes, data, f'{SRUN} {option} sh -ec "{task}"')

    entrants = {
        "With `background`": partial(train, "background"),
        "Waiting for the copy": partial(train, "nocache"),
        "Reading from slowfs": partial(train, None),
    }
    runs = bench.race("epochs", entrants)
    title = "Three epochs of Grain over `small`, with four readers and 0.2 ms of waiting a sample"
    table = Table("background-epochs", title, ["", "Seconds", "Lead of `background`"])
    ours = runs["With `background`"]
    for name, run in runs.items():
        table.add(
            name,
            run.seconds,
            "" if run is ours else against_goal(run.seconds / ours.seconds, 1),
        )
    return table


def run(bench: Bench) -> Iterator[Table]:
    with cluster(bench, "release", bench.work) as nodes:
        yield first_task(bench, nodes)
        yield epochs(bench, nodes)
