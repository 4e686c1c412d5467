"""Memory and time a file for millions of empty files, and for a tenth as many. One run each."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path

from ..copying import SSTAGE
from ..report import Table
from ..runner import Bench, Run, call, measure, touch_memory

SHAPES = {
    "1,000 a directory": (2_000_000, 1000),
    "one directory": (1_000_000, sys.maxsize),
}
KERNEL_BYTES_A_FILE = 1500


def fill(tree: Path, files: int, width: int) -> None:
    for first in range(0, files, width):
        (tree / str(first)).mkdir(parents=True)
        directory = os.open(tree / str(first), os.O_RDONLY)
        for number in range(first, min(files, first + width)):
            os.mknod(f"sample_{number:08}.bin", 0o644, dir_fd=directory)
        os.close(directory)


def copy(bench: Bench, files: int, width: int) -> Run:
    inodes = 2 * files + 1000
    with bench.disk(inodes) as source, bench.disk(inodes) as destination:
        fill(source / "tree", files, width)
        call("sync", "--file-system", source)
        touch_memory(files * KERNEL_BYTES_A_FILE)
        run = measure(
            SSTAGE,
            sstage=bench.sstage,
            source=source / "tree",
            copy=destination / "tree",
        )
        if os.statvfs(source).f_ffree != os.statvfs(destination).f_ffree:
            sys.exit("bench: the copy has another number of files")
        return run


def run(bench: Bench) -> Iterator[Table]:
    columns = ["Shape", "Files", "Seconds", "MB", "us a file", "At a tenth", "Ratio"]
    table = Table("scale", "Copying many empty files from a local disk", columns)
    for shape, (count, width) in SHAPES.items():
        files = int(count * bench.scale)
        tenth, whole = copy(bench, files // 10, width), copy(bench, files, width)
        each, at_a_tenth = (
            whole.seconds / files * 1e6,
            tenth.seconds / (files // 10) * 1e6,
        )
        ratio = f"{each / at_a_tenth:.2f}x ({'within' if each <= 1.3 * at_a_tenth else 'over'} 1.3x)"
        table.add(
            shape, f"{files:,}", whole.seconds, whole.peak_mb, each, at_a_tenth, ratio
        )
    yield table
