"""A throwaway Slurm cluster for the suites that need one."""

import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .runner import REPOSITORY, Bench

NOW = "date +%s.%N"
IDLE = 'while [ -n "$(squeue -h)" ]; do sleep 0.05; done; sleep 0.1'
QUIET = "while pgrep -x 'prolog|epilog' >/dev/null; do sleep 0.05; done"


@dataclass
class Cluster:
    shell: "subprocess.Popen[str]"

    def output(self, script: str) -> str:
        """Runs a script as root on the controller, and waits until its jobs have ended."""
        assert self.shell.stdin and self.shell.stdout
        print(f"said=$(exec </dev/null; {script}); {IDLE}", file=self.shell.stdin)
        print("echo $said", file=self.shell.stdin)
        said = self.shell.stdout.readline()
        if not said:
            sys.exit(f"bench: this failed in the cluster: {script}")
        return said.strip()

    def mount_slowfs(self, source: str, *more: str) -> None:
        """Shows `source` at /slow, cold, once the last job's files are deleted."""
        options = ",".join([f"source={source},delay_us=500,mbps=200", *more])
        self.output(
            f"{QUIET}; umount -q -l /slow || :; slowfs -o {options} /slow >/dev/null"
        )

    def slowfs_counters(self, at: str = "/slow") -> dict[str, float]:
        words = self.output(f"cat {at}/.slowfs-stats").split()
        return dict(zip(words[::2], map(float, words[1::2]), strict=True))

    def seconds(self, script: str) -> float:
        """From the script's start to the last time that it prints."""
        began, *times = map(float, self.output(f"{NOW}; {script}").split())
        return max(times) - began


@contextmanager
def cluster(
    bench: Bench,
    profile: str,
    data: Path = REPOSITORY,
    inodes: int = 500_000,
    plugstack: str = "",
    nodes: int = 2,
    own_networks: bool = False,
) -> Iterator[Cluster]:
    """`data` shows at /lab."""
    settings = {
        "PROFILE": profile,
        "PLUGSTACK": plugstack,
        "NODES": str(nodes),
        "NETWORKS": "1" if own_networks else "",
        "LAB": str(data),
        "TOOLS": str(bench.target / "tools"),
        "DISKS": str(bench.work),
        "SCRATCH": f"ext4:16G:{inodes}",
        "SETUP": "mkdir /slow",
    }
    command = [str(REPOSITORY / "tools/cluster.sh"), "bash", "-e"]
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command,
        env=os.environ | settings,
        stdin=pipe,
        stdout=pipe,
        text=True,
        bufsize=1,
    ) as shell:
        yield Cluster(shell)


def as_alice(script: str, host: str = "ctl") -> str:
    return f"cluster-host run {host} alice sh -ec '{script}'"
