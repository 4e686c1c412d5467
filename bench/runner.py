"""What every suite needs: datasets, mounts, timed commands and rounds."""

import fcntl
import mmap
import os
import random
import shlex
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parent.parent
EXT4_SHUTDOWN, WITHOUT_FLUSH = 0x8004587D, 2


@dataclass
class Run:
    """One timed run, or the medians of several."""

    seconds: float
    cpu_seconds: float = 0.0
    peak_mb: float = 0.0
    counts: dict[str, float] = field(default_factory=dict)
    kernel_seconds: float = 0.0
    """The part of `cpu_seconds` that was spent in the kernel."""


@dataclass
class Slowfs:
    path: Path

    def counters(self) -> dict[str, float]:
        lines = (self.path / ".slowfs-stats").read_text().splitlines()
        return {name: float(value) for name, value in map(str.split, lines)}


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def call(*command: str | Path) -> None:
    """Runs a command that is not timed."""
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def measure(script: str, **paths: Path) -> Run:
    """Times a shell script, in which each {name} stands for that path."""
    script = script.format(
        **{name: shlex.quote(str(path)) for name, path in paths.items()}
    )
    with tempfile.NamedTemporaryFile("r") as usage:
        timed = ["time", "-o", usage.name, "-f", "%U %S %M", "sh", "-ec", script]
        began = time.monotonic()
        done = subprocess.run(timed, check=False, capture_output=True, errors="replace")
        seconds = time.monotonic() - began
        if done.returncode != 0:
            sys.exit(f"bench: this failed: {script}\n{done.stderr}")
        user, system, peak_kib = map(float, usage.read().split())
    return Run(seconds, user + system, peak_kib * 1024 / 1e6, kernel_seconds=system)


def require_equal(original: Path, copy: Path) -> None:
    """Ends the benchmark unless names, link targets and contents are the same."""
    if subprocess.run(
        ["diff", "-rq", "--no-dereference", original, copy], check=False
    ).returncode:
        sys.exit(f"bench: {copy} is not a copy of {original}")


def touch_memory(size: int) -> None:
    """A virtual machine may have handed its free pages back, which the next writer would pay for.

    Small writes draw on scattered pages and big ones on whole blocks, so both are touched.
    """
    size += 128 << 20
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
    with (
        mmap.mmap(-1, size, flags | mmap.MAP_POPULATE),
        mmap.mmap(-1, size, flags) as blocks,
    ):
        blocks.madvise(mmap.MADV_HUGEPAGE)
        blocks[:: mmap.PAGESIZE] = bytes(len(range(0, size, mmap.PAGESIZE)))


def files_in(tree: Path) -> list[Path]:
    return [
        path for path in tree.rglob("*") if path.is_file() and not path.is_symlink()
    ]


@dataclass
class Bench:
    work: Path
    """Removed at the end."""
    target: Path
    scale: float
    rounds: int

    @property
    def sstage(self) -> Path:
        return self.target / "release/sstage"

    @property
    def library(self) -> Path:
        """The program of library.rs."""
        return self.target / "release/bench-library"

    def conditions(self) -> str:
        cores = len(os.sched_getaffinity(0))
        kernel = ".".join(os.uname().release.split(".")[:2])
        machine = f"{cores} cores, Linux {kernel}, load {os.getloadavg()[0]:.0f}"
        return f"{machine}, SCALE={self.scale:g}, ROUNDS={self.rounds}"

    def dataset(self, kind: str, scale: float = 1.0) -> Path:
        """A dataset of tools/mkdata.py, made once and shared by the suites: do not change it."""
        scale *= self.scale
        path = self.work / f"{kind}-{scale:g}"
        if not path.exists():
            call(
                sys.executable,
                REPOSITORY / "tools/mkdata.py",
                kind,
                path,
                f"--scale={scale}",
            )
            call("sync", "--file-system", path)
        return path

    @contextmanager
    def slowfs(
        self, source: Path, options: str = "delay_us=500,mbps=200"
    ) -> Iterator[Slowfs]:
        """`source` as cold shared storage."""
        with tempfile.TemporaryDirectory(dir=self.work) as mount:
            call(
                self.target / "tools/slowfs", "-o", f"source={source},{options}", mount
            )
            try:
                yield Slowfs(Path(mount))
            finally:
                call("umount", "--lazy", mount)

    @contextmanager
    def disk(self, inodes: int = 500_000) -> Iterator[Path]:
        """A new ext4, so that no run inherits another's dirty pages or freed inodes."""
        with tempfile.TemporaryDirectory(dir=self.work) as place:
            image, mount = Path(place, "image"), Path(place, "disk")
            mount.mkdir()
            call(
                "mkfs.ext4",
                "-qF",
                "-N",
                str(inodes),
                "-E",
                "lazy_journal_init",
                image,
                "32G",
            )
            call("mount", "-o", "loop,noinit_itable", image, mount)
            try:
                yield mount
            finally:
                top = os.open(mount, os.O_RDONLY)
                fcntl.ioctl(top, EXT4_SHUTDOWN, struct.pack("I", WITHOUT_FLUSH))
                os.close(top)
                call("umount", "--lazy", mount)

    def race(
        self,
        case: str,
        entrants: Mapping[str, Callable[[], Run]],
        runs_a_round: int = 1,
    ) -> dict[str, Run]:
        """Each entrant's medians, over rounds in shuffled order.

        One that took over 3 s, and over twice as long as three others, runs only once.
        """
        runs: dict[str, list[Run]] = {name: [] for name in entrants}
        racing = list(entrants)
        for _ in range(self.rounds * runs_a_round):
            for name in random.sample(racing, len(racing)):
                runs[name].append(run := entrants[name]())
                note(
                    f"{case}: {name}: {run.seconds:.2f} s, CPU {run.cpu_seconds:.2f} s"
                )
            third = sorted(done[0].seconds for done in runs.values())[:3][-1]
            racing = [
                name for name in racing if runs[name][0].seconds <= max(3, 2 * third)
            ]
        return {name: _medians(done) for name, done in runs.items()}


def _medians(runs: list[Run]) -> Run:
    return Run(
        statistics.median(run.seconds for run in runs),
        statistics.median(run.cpu_seconds for run in runs),
        statistics.median(run.peak_mb for run in runs),
        {
            name: statistics.median(run.counts[name] for run in runs)
            for name in runs[0].counts
        },
        statistics.median(run.kernel_seconds for run in runs),
    )
