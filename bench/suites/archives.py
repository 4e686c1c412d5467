"""Unpacking from shared storage, beside tar and unzip."""

import shutil
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..report import Table, against_goal
from ..runner import Bench, Run, call, files_in, measure, require_equal, touch_memory

GOAL = 2
SSTAGE = "{sstage} copy --extract {source}'/*' {copy}"
TAR = 'mkdir {copy}; for archive in {source}/*; do tar -xf "$archive" -C {copy}; done'
UNZIP = "unzip -q {source}/a.zip -d {copy}"
SHARDS = "ls | split -n r/8 --filter='tar -cf $FILE.tar -T -' - {packed}/"

# The dataset, how it is packed, the command for that, and the peer.
CASES = [
    ("small", "tar", "tar -cf {packed}/a.tar .", TAR),
    ("small", "8 tars", SHARDS, TAR),
    ("flat", "tar", "tar -cf {packed}/a.tar .", TAR),
    ("one", "tar", "tar -cf {packed}/a.tar .", TAR),
    ("text", "tar.gz", "tar -c . | gzip -1 > {packed}/a.tar.gz", TAR),
    ("text", "tar.zst", "tar --zstd -cf {packed}/a.tar.zst .", TAR),
    ("small", "zip, stored", "zip -qr0 {packed}/a.zip .", UNZIP),
    ("text", "zip", "zip -qr1 {packed}/a.zip .", UNZIP),
]


def text(bench: Bench) -> Path:
    """A quarter of `small` in eight letters, as random bytes would not compress."""
    path = bench.work / "text"
    if not path.exists():
        shutil.copytree(bench.dataset("small", 0.25), path)
        for file in files_in(path):
            file.write_bytes(file.read_bytes().translate(b"eeeeeettta  oin\n" * 16))
    return path


def unpack(
    bench: Bench, data: Path, packed: Path, script: str, checked: set[str]
) -> Run:
    size = sum(file.stat().st_size for file in files_in(data))
    with bench.disk() as disk, bench.slowfs(packed) as slowfs:
        # slowfs must never wait for the disk.
        measure("cat {packed}/* >/dev/null", packed=packed)
        touch_memory(2 * size)
        run = measure(
            script, sstage=bench.sstage, source=slowfs.path, copy=disk / "copy"
        )
        run.counts = slowfs.counters()
        if script not in checked:
            require_equal(data, disk / "copy")
            checked.add(script)
        return run


def run(bench: Bench) -> Iterator[Table]:
    columns = [
        "Data",
        "Packed as",
        "sstage",
        "tar -xf or unzip",
        "Lead",
        "sstage's peak MB",
    ]
    table = Table("archives", "Seconds to unpack from slowfs", columns)
    for kind, form, pack, peer in CASES:
        data = text(bench) if kind == "text" else bench.dataset(kind)
        packed = bench.work / "packed"
        packed.mkdir()
        measure(f"cd {{data}}; {pack}", data=data, packed=packed)
        call("sync", "--file-system", packed)
        timed = partial(unpack, bench, data, packed, checked=set())
        entrants = {"sstage": partial(timed, SSTAGE), "peer": partial(timed, peer)}
        runs = bench.race(f"{kind}, {form}", entrants)
        ours, theirs = runs["sstage"], runs["peer"]
        lead = against_goal(theirs.seconds / ours.seconds, GOAL)
        table.add(kind, form, ours.seconds, theirs.seconds, lead, ours.peak_mb)
        shutil.rmtree(packed)
    yield table
