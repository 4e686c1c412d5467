"""Images: packing, staging and reading them, against loose files and mksquashfs."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..cluster import NOW, Cluster, as_alice, cluster
from ..report import Table, against_goal, verdict
from ..runner import REPOSITORY, Bench, Run, call, measure, require_equal, touch_memory
from .scale import fill

PACK = "{sstage} pack {source} {image}"
MKSQUASHFS = "mksquashfs {source} {image} -quiet -no-progress -noI -noId -noD -noF -no-fragments -no-duplicates -no-xattrs"
SRUN = "srun -w n1 --storage-checks=off"
TRUST = 'volume = [{ path = "/slow", kind = "pfs", trusted_images = true }]'
FREED = "while cluster-host run n1 root sh -c 'find /scratch/[0-9]* /scratch/.sstage/work/* /scratch/.sstage/trash/* -prune 2>/dev/null' | grep -q .; do sleep 0.01; done"
FILES = 2_000_000


def packing(bench: Bench) -> Table:
    columns = ["Data", "sstage pack", "mksquashfs", "Lead"]
    table = Table(
        "pack",
        "Seconds to make an uncompressed squashfs from slowfs at 0.5 ms",
        columns,
    )

    def once(data: Path, script: str) -> Run:
        with bench.slowfs(data) as source, bench.disk() as disk:
            touch_memory(300 << 20)
            run = measure(
                script,
                sstage=bench.sstage,
                source=source.path,
                image=disk / "image.sqsh",
            )
            call("unsquashfs", "-dest", disk / "tree", disk / "image.sqsh")
            require_equal(data, disk / "tree")
            return run

    for kind in ["small", "flat"]:
        data = bench.dataset(kind, 0.25)
        entrants = {
            "ours": partial(once, data, PACK),
            "theirs": partial(once, data, MKSQUASHFS),
        }
        ours, theirs = (run.seconds for run in bench.race(kind, entrants).values())
        table.add(f"{kind} x 0.25", ours, theirs, against_goal(theirs / ours, 5))
    return table


def staged(nodes: Cluster, entry: str) -> Run:
    """With the seconds from the task's end until scratch is free."""
    nodes.mount_slowfs("/lab")
    option = entry and f"--stage-to-scratch=/slow/{entry}"
    script = f"{NOW}; {as_alice(f'{SRUN} {option} {NOW} 2>/dev/null')}; {FREED}; {NOW}"
    began, started, freed = map(float, nodes.output(script).split())
    return Run(started - began, counts={"freed": freed - started})


def staging(bench: Bench, nodes: Cluster) -> Table:
    data = bench.dataset("tiny")
    call(bench.sstage, "pack", data, bench.work / "tiny.sqsh")
    entries = {"plain": "", "loose": data.name, "image": "tiny.sqsh::mount"}
    runs = bench.race(
        "tiny", {name: partial(staged, nodes, entry) for name, entry in entries.items()}
    )
    plain, loose, image = runs.values()
    title = f"Staging {200_000 * bench.scale:,.0f} files of 1 KB from slowfs at 0.5 ms"
    table = Table("image-staging", title, ["", "Loose", "As an image"])
    lead = against_goal(loose.seconds / image.seconds, 10)
    table.add(
        "Seconds until the first task", loose.seconds, f"{image.seconds:.2f}: {lead}"
    )
    freed = [
        max(0, run.counts["freed"] - plain.counts["freed"]) for run in (loose, image)
    ]
    table.add(
        "Seconds until scratch is free, beyond a plain job's",
        freed[0],
        verdict(freed[1], 0.1, "s"),
    )
    return table


def read_randomly(nodes: Cluster, entry: str, config: str, kind: str) -> Run:
    """`kind` is the file system that must serve the files."""
    nodes.mount_slowfs("/lab")
    nodes.output(f"echo '{config}' >/etc/slurm/sstage.toml")
    touch_memory(600 << 20)
    task = f"findmnt -no FSTYPE -T \\$SSTAGE_DIR/data | grep -q {kind} &&"
    task += " python3 /pfs/random_reads.py \\$SSTAGE_DIR/data /pfs/names"
    srun = f'{SRUN} --stage-to-scratch=/slow/{entry} sh -c "{task}" 2>/dev/null'
    first, second = map(float, nodes.output(as_alice(srun)).split())
    return Run(0, counts={"first": first, "second": second})


def reading(bench: Bench, nodes: Cluster) -> Table:
    columns = [
        "Data",
        "",
        "First pass",
        "Against loose files",
        "Second pass",
        "Against loose files",
    ]
    table = Table(
        "image-reading",
        "Files that four processes read a second, in random order",
        columns,
    )
    shutil.copy(REPOSITORY / "bench/random_reads.py", bench.work)
    once = partial(read_randomly, nodes)
    for kind, scale in [("small", 0.25), ("flat", 1)]:
        data = bench.dataset(kind, scale)
        call(bench.sstage, "pack", data, bench.work / f"{kind}.sqsh")
        call("mkfs.erofs", bench.work / f"{kind}.erofs", data)
        nodes.output(
            f"cp /lab/random_reads.py /pfs; cd /lab/{data.name}; find . -type f >/pfs/names"
        )
        entrants = {"loose files": partial(once, f"{data.name}:data", TRUST, "ext4")}
        for name, ending, program in [
            ("squashfs", "sqsh", "squashfuse_ll"),
            ("erofs", "erofs", "erofsfuse"),
        ]:
            entry = f"{kind}.{ending}:data:mount"
            entrants[f"{name}, by the kernel"] = partial(once, entry, TRUST, name)
            if nodes.output(f"command -v {program} || :"):
                entrants[f"{name}, by FUSE"] = partial(
                    once, entry, "volume = []", "fuse"
                )
        runs = bench.race(kind, entrants)
        loose = runs["loose files"]
        for name, run in runs.items():
            cells: list[str | float] = [
                f"{kind} x {scale:g}" if run is loose else "",
                name,
            ]
            for turn in ["first", "second"]:
                ratio = against_goal(run.counts[turn] / loose.counts[turn], 0.5)
                cells += [run.counts[turn], "" if run is loose else ratio]
            table.add(*cells)
    return table


def millions(bench: Bench, nodes: Cluster) -> Table:
    files, image = int(FILES * bench.scale), bench.work / "many.sqsh"
    with bench.disk(files + files // 100 + 1000) as source:
        fill(source / "tree", files, 1000)
        packed = measure(PACK, sstage=bench.sstage, source=source / "tree", image=image)
    nodes.output(f"echo '{TRUST}' >/etc/slurm/sstage.toml")
    job = staged(nodes, "many.sqsh::mount")
    count = as_alice(
        f'{SRUN} --stage-to-scratch=/slow/many.sqsh::mount sh -c "find \\$SSTAGE_DIR/many -type f | wc -l" 2>/dev/null'
    )
    if int(nodes.output(count)) != files:
        raise SystemExit("bench: the image has another number of files")
    columns = [
        "Files",
        "Seconds to pack",
        "Peak MB",
        "Image, MB",
        "Seconds to stage and mount",
    ]
    table = Table(
        "image-scale",
        "Empty files, packed from a local disk and staged from slowfs",
        columns,
    )
    table.add(
        f"{files:,}",
        packed.seconds,
        packed.peak_mb,
        image.stat().st_size / 1e6,
        job.seconds,
    )
    return table


def run(bench: Bench) -> Iterator[Table]:
    yield packing(bench)
    # The job's user reads it through slowfs.
    bench.work.chmod(0o755)
    with cluster(bench, "release", bench.work) as nodes:
        nodes.output(f"echo '{TRUST}' >/etc/slurm/sstage.toml")
        yield staging(bench, nodes)
        yield reading(bench, nodes)
        yield millions(bench, nodes)
