"""The throwaway cluster, as root on its controller sees it."""

import os
import pwd
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Lock

USERS = ("alice", "bob", "carol")
INSTALLED = ("/usr/libexec/sstage/", "/usr/bin/sstage")
# The emulated machine has no object store, no Apptainer and no network between its nodes.
IS_EMULATED = Path("/usr/local/bin/vm-host").exists()
# Every wait is this many times longer there.
SLOWDOWN = 10 if IS_EMULATED else 1
LOGS = Path("/var/log/slurm")

Ran = subprocess.CompletedProcess[str]


def run(*command: str, user: str = "root", env: Mapping[str, str] | None = None) -> Ran:
    account = pwd.getpwnam(user)
    return subprocess.run(
        command,
        user=account.pw_uid,
        group=account.pw_gid,
        extra_groups=os.getgrouplist(user, account.pw_gid),
        cwd=account.pw_dir if user in USERS else "/",
        env={
            "PATH": os.environ["PATH"],
            "HOME": account.pw_dir,
            "USER": user,
            **(env or {}),
        },
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=180 * SLOWDOWN,
    )


def output(*command: str) -> str:
    ran = run(*command)
    if ran.returncode:
        raise RuntimeError(f"{' '.join(command)} failed: {ran.stderr}")
    return ran.stdout


def ask_slurm(*command: str) -> str:
    """The controller drops requests while it reads its config again, so this asks for a while."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with suppress(RuntimeError):
            return output(*command)
        time.sleep(0.5)
    return output(*command)


NODES = tuple(output("sinfo", "-h", "-N", "-o", "%N").split())


def run_on(node: str, *command: str) -> Ran:
    return run("cluster-host", "run", node, "root", *command)


def proc(node: str) -> Path:
    """The entry in /proc of a process that has the node's mounts."""
    return Path("/proc", Path(f"/etc/cluster/{node}.pid").read_text().strip())


def on(node: str, path: str) -> Path:
    return proc(node) / "root" / path.lstrip("/")


def give(path: Path, user: str) -> None:
    account = pwd.getpwnam(user)
    for each in [path, *path.rglob("*")]:
        os.lchown(each, account.pw_uid, account.pw_gid)


def text(path: Path) -> str:
    """Empty if there is no such file."""
    try:
        return path.read_text(errors="replace")
    except (FileNotFoundError, ProcessLookupError):
        return ""


class Syslog:
    """sstage's lines on all hosts. Faults look often, so each line is read only once."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.read: Counter[Path] = Counter()
        self.lock = Lock()

    def __call__(self) -> list[str]:
        with self.lock:
            for log in sorted(LOGS.glob("*.syslog")):
                with log.open("rb") as file:
                    file.seek(self.read[log])
                    new, end, _ = file.read().rpartition(b"\n")
                self.read[log] += len(new + end)
                lines = new.decode(errors="replace").splitlines()
                self.lines += (f"{log.stem}: {x}" for x in lines if " sstage[" in x)
            return self.lines


syslog = Syslog()


def within(seconds: float, holds: Callable[[], object], pause: float = 0.1) -> bool:
    deadline = time.monotonic() + seconds * SLOWDOWN
    while not holds():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause * SLOWDOWN)
    return True


@dataclass
class Process:
    """One of sstage's helpers, or a child that it forked."""

    pid: int
    program: str
    is_root: bool
    # Slurm started it and waits for it.
    is_hook: bool
    is_for_task: bool


def program_of(pid: str) -> str:
    try:
        return os.readlink(f"/proc/{pid}/exe")
    except OSError:
        return ""


def pids() -> set[str]:
    return set(filter(str.isdigit, os.listdir("/proc")))


def helpers(known: Collection[str] = ()) -> Iterator[Process]:
    """On all hosts, since the controller's PID namespace holds the nodes'."""
    for pid in pids().difference(known):
        program = program_of(pid)
        if program.startswith(INSTALLED) and (
            status := text(Path("/proc", pid, "status"))
        ):
            fields = dict(line.split(":", 1) for line in status.splitlines())
            yield Process(
                pid=int(pid),
                program=os.path.basename(program),
                is_root=fields["Uid"].split()[0] == "0",
                is_hook="/slurmstepd" in program_of(fields["PPid"].strip()),
                is_for_task="\0task" in text(Path("/proc", pid, "cmdline")),
            )
