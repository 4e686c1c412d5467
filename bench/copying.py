"""The copy tools, each with its best flags, and one timed and checked copy."""

from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from .runner import Bench, Run, files_in, measure, require_equal, touch_memory

SSTAGE = "{sstage} copy {source} {copy}"
CP = "cp -a {source} {copy}"
RSYNC = "rsync -aHW --inplace {source}/ {copy}"


def xargs(processes: int, files: int) -> str:
    batch = max(1, min(64, files // processes))
    return (
        "cd {source}; mkdir {copy}; find . -type d -print0 | (cd {copy}; xargs -0 mkdir -p); "
        f"find . ! -type d -print0 | xargs -0 -P{processes} -n{batch} cp -dp --parents -t {{copy}}"
    )


def rclone(transfers: int, streams: int) -> str:
    return (
        f"rclone copy --config /dev/null --transfers {transfers} --checkers {transfers} "
        f"--multi-thread-streams {streams} --multi-thread-cutoff 64M --links --no-check-dest "
        "--ignore-checksum --local-no-check-updated {source} {copy}"
    )


@dataclass
class Case:
    bench: Bench
    data: Path
    slowfs_options: str | None
    """None reads from the local disk."""
    checked: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        self.files = files_in(self.data)
        self.size = sum(path.stat().st_size for path in self.files)

    def run(self, script: str, **paths: Path) -> Run:
        """Times `script` on new mounts. The first copy that it makes is compared with the data."""
        with ExitStack() as mounts:
            copy = mounts.enter_context(self.bench.disk()) / "copy"
            slowfs = None
            if self.slowfs_options:
                slowfs = mounts.enter_context(
                    self.bench.slowfs(self.data, self.slowfs_options)
                )
            source = slowfs.path if slowfs else self.data
            # Whatever was evicted comes back, as slowfs must never wait for the disk.
            measure("find {data} -type f -exec cat {{}} + >/dev/null", data=self.data)
            touch_memory(2 * self.size)
            run = measure(
                script, sstage=self.bench.sstage, source=source, copy=copy, **paths
            )
            run.counts = slowfs.counters() if slowfs else {}
            if "{copy}" in script and script not in self.checked:
                require_equal(self.data, copy)
                self.checked.add(script)
            return run
