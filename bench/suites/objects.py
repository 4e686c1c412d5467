"""Copies from and to an S3 server that is 20 ms away, in a network that leads nowhere else."""

import ctypes
import itertools
import os
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from ..copying import Case
from ..report import Table, against_goal
from ..runner import REPOSITORY, Bench, Run, call, measure, require_equal

CLONE_NEWNET = 0x40000000
SERVER, RELAY, LISTER = 8333, 8334, 8335
S5CMD = Path("/var/cache/sstage/s5cmd/bin/s5cmd")
KEYS, MOST_MB = 1_000_000, 300
CASES = {"flat": (1.0, 1.5), "one": (0.5, 1.0)}
"""Each dataset's scale, and the goal for it."""


def settings(port: int) -> dict[str, str]:
    """All that a tool gets, so that none finds the credentials or the proxy of whoever runs this."""
    endpoint = f"http://127.0.0.1:{port}"
    return {
        "PATH": f"{S5CMD.parent}:/usr/local/bin:/usr/bin:/bin",
        "HOME": "/nonexistent",
        "AWS_ACCESS_KEY_ID": "writer",
        "AWS_SECRET_ACCESS_KEY": "writer-secret",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "S3_ENDPOINT_URL": endpoint,
        "RCLONE_S3_ENDPOINT": endpoint,
    }


def commands(source: str, copy: str) -> dict[str, str]:
    """The peers get as many requests in flight as sstage has, and make no check that can be left out."""
    env = "env -i " + " ".join(map("=".join, settings(RELAY).items()))
    remotes = f"{source} {copy}".replace("s3://", ":s3:")
    return {
        "sstage": f"{env} {{sstage}} copy {source} {copy}",
        "s5cmd": f"{env} s5cmd --log error --numworkers 256 cp -c 16 -p 16 {source}/'*' {copy}/",
        "rclone": f"{env} rclone copy --config /dev/null --s3-provider SeaweedFS --s3-env-auth "
        "--transfers 256 --checkers 256 --multi-thread-streams 16 --multi-thread-cutoff 64M "
        "--s3-upload-concurrency 16 --s3-chunk-size 16M --no-check-dest --ignore-checksum "
        f"--s3-no-head --s3-no-check-bucket --s3-disable-checksum --use-server-modtime {remotes}",
    }


@contextmanager
def own_network() -> Iterator[None]:
    libc = ctypes.CDLL(None, use_errno=True)
    with open("/proc/self/ns/net") as before:
        if libc.unshare(CLONE_NEWNET) != 0:
            sys.exit(f"bench: no network namespace: {os.strerror(ctypes.get_errno())}")
        try:
            call("ip", "link", "set", "lo", "up")
            yield
        finally:
            libc.setns(before.fileno(), CLONE_NEWNET)


@contextmanager
def listening(port: int, *command: str | Path) -> Iterator[None]:
    with subprocess.Popen(command) as server:
        try:
            while server.poll() is None:
                with suppress(ConnectionRefusedError):
                    socket.create_connection(("127.0.0.1", port)).close()
                    break
                time.sleep(0.05)
            yield
        finally:
            server.kill()


@contextmanager
def distant_store(bench: Bench) -> Iterator[None]:
    relay = bench.work / "delay"
    call("cc", "-O2", "-pthread", "-o", relay, REPOSITORY / "bench/delay.c")
    with bench.disk() as disk:
        server = int(subprocess.check_output([REPOSITORY / "tools/s3-server.sh", disk]))
        try:
            with listening(RELAY, relay, str(RELAY), str(SERVER), "20"):
                yield
        finally:
            os.kill(server, signal.SIGKILL)


def race(bench: Bench, kind: str, scale: float) -> dict[str, dict[str, Run]]:
    case, numbers = Case(bench, bench.dataset(kind, scale), None), itertools.count()
    uploaded: dict[str, str] = {}

    def upload(tool: str) -> Run:
        url = f"s3://private/{next(numbers)}"
        run = case.run(commands("{source}", url)[tool])
        if uploaded.setdefault(tool, url) == url:
            with bench.disk() as disk:
                measure(commands(url, "{copy}")["s5cmd"], copy=disk / "copy")
                require_equal(case.data, disk / "copy")
        return run

    def download(tool: str) -> Run:
        return case.run(commands(uploaded["s5cmd"], "{copy}")[tool])

    with distant_store(bench):
        return {
            way: bench.race(
                f"{kind} {way}",
                {tool: partial(copy, tool) for tool in commands("", "")},
            )
            for way, copy in {"up": upload, "down": download}.items()
        }


def peaks_mb(*command: str | Path) -> list[float]:
    """The highest resident size of the command, and of each of its children."""
    peaks: dict[str, float] = {}
    with tempfile.TemporaryFile() as said:
        process = subprocess.Popen(
            command, env=settings(LISTER), stdout=said, stderr=said
        )
        while process.poll() is None:
            with suppress(OSError, IndexError):
                lists = Path(f"/proc/{process.pid}/task").glob("*/children")
                children = " ".join(file.read_text() for file in lists).split()
                for pid in [str(process.pid), *children]:
                    status = Path(f"/proc/{pid}/status").read_text()
                    peaks[pid] = int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6
            time.sleep(0.02)
        if process.returncode != 0:
            said.seek(0)
            sys.exit(f"bench: this failed: {command}\n{said.read().decode()}")
    return list(peaks.values())


def memory(bench: Bench) -> Table:
    keys = int(KEYS * bench.scale)
    table = Table(
        "objects-memory",
        f"Peak MB for {keys:,} empty objects",
        ["Command", "sstage", "objects", "Together"],
    )
    lister = [
        sys.executable,
        str(REPOSITORY / "bench/many_keys.py"),
        str(LISTER),
        str(keys),
    ]
    with listening(LISTER, *lister), bench.disk(2 * keys + 1000) as disk:
        free = os.statvfs(disk).f_ffree
        for verb, dest in {"plan": [], "copy": [disk / "copy"]}.items():
            own, *others = peaks_mb(bench.sstage, verb, "s3://many", *dest)
            total = own + sum(others)
            verdict = (
                f"{total:.0f} ({'meets' if total < MOST_MB else 'misses'} {MOST_MB})"
            )
            table.add(f"sstage {verb}", own, sum(others), verdict)
        if free - os.statvfs(disk).f_ffree < keys:
            sys.exit("bench: the copy lacks files")
    return table


def run(bench: Bench) -> Iterator[Table]:
    call(REPOSITORY / "tools/conda.sh", "seaweedfs", "weed")
    call(REPOSITORY / "tools/conda.sh", "s5cmd", "s5cmd")
    # The relay needs six descriptors for each connection.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    table = Table(
        "objects",
        "Seconds to copy to and from SeaweedFS, 20 ms away",
        ["Data", "Way", *commands("", ""), "Best peer / sstage"],
    )
    with own_network():
        for kind, (scale, goal) in CASES.items():
            for way, runs in race(bench, kind, scale).items():
                ours, *peers = (run.seconds for run in runs.values())
                lead = against_goal(min(peers) / ours, goal)
                table.add(f"{kind} x {scale:g}", way, ours, *peers, lead)
        yield table
        yield memory(bench)
