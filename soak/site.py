"""The site that the campaign runs on: volumes, config, sources, and what no job may touch."""

import hashlib
import math
import os
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from .cluster import NODES, USERS, give, on, output

CONFIG = Path("/etc/slurm/sstage.toml")
SCRATCH_ROOTS = ("/scratch", "/scratch/second")
NOTES, RESULTS, VAULT = Path("/common/notes"), Path("/results"), Path("/common/vault")
# /slow and /trickle show /pfs. The first has faults; the second takes half a minute to copy from.
SLOW_FAULTS, SLOW_STATS = Path("/run/slow-faults"), Path("/slow/.slowfs-stats")
FORGERS_SLURM_CONF = Path("/etc/slurm/forger.conf")
SECRET = b"for its owner alone"


def config(
    enabled: bool = True, root: str = "/scratch", cache: str = "50%", requests: int = 64
) -> str:
    return f"""
        enabled = {str(enabled).lower()}
        scratch = {{ root = "{root}", stall_timeout = "5s" }}
        cache = {{ max_size = "{cache}", account = "keeper" }}
        volume = [
            {{ path = "/pfs", kind = "pfs" }},
            {{ path = "/results", kind = "sfs" }},
            {{ path = "/slow", kind = "pfs", max_requests = {requests} }},
            {{ path = "/trickle", kind = "sfs", max_requests = 1 }},
            {{ path = "/datasets", kind = "dataset", cache = true }},
        ]
    """


def configure(text: str, mode: int = 0o644) -> None:
    new = CONFIG.with_suffix(".new")
    new.write_text(text)
    new.chmod(mode)
    new.rename(CONFIG)


def digest(data: bytes) -> str:
    return hashlib.md5(data).hexdigest()


@dataclass
class Source:
    """A tree under /pfs. For each file, the digests that it has had, and until when."""

    path: Path
    history: dict[str, dict[str, float]] = field(default_factory=dict)

    def fill(self, random: Random, owner: str) -> "Source":
        for number in range(14):
            name = f"{('a', 'a/deep', 'b')[number % 3]}/{number}.bin"
            data = random.randbytes(
                random.choice((16, 900, 5000, 30_000)) if number else 300_000
            )
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            (self.path / name).write_bytes(data)
            self.history[name] = {digest(data): math.inf}
        give(self.path, owner)
        return self

    def change(self, random: Random) -> Path:
        """Keeps the file's size and modification time, as the hardest case for a cache."""
        name = random.choice(sorted(self.history))
        path, start = self.path / name, random.randbytes(16)
        before, old = path.stat(), path.read_bytes()
        self.history[name][digest(start + old[16:])] = math.inf
        with path.open("r+b") as file:
            file.write(start)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
        self.history[name][digest(old)] = time.monotonic()
        return path


def facts(path: Path) -> tuple[int, ...]:
    """What any write, and any read of a secret, would change."""
    about = path.lstat()
    identity = (about.st_ino, about.st_mode, about.st_uid, about.st_gid)
    if path.is_dir():
        return identity
    return (*identity, about.st_ctime_ns, about.st_atime_ns * (path.name == "secret"))


class Site:
    def __init__(self, random: Random) -> None:
        self.sources = {
            user: [
                Source(Path(f"/pfs/{user}/data/{n}")).fill(random, user)
                for n in range(3)
            ]
            for user in USERS
        }
        self.dataset = Source(Path("/pfs/datasets/images")).fill(random, "carol")
        # Its archives are made once, so it never changes.
        self.packed = Source(Path("/pfs/packed/tree")).fill(random, "carol")
        for kind in ("gztar", "zip"):
            shutil.make_archive(str(self.packed.path), kind, self.packed.path)
        mount_volumes()
        configure(config())
        make_forgers_conf()
        self.guarded = [Path(f"/pfs/{user}/data") for user in USERS]
        self.guarded += [Path("/pfs/datasets"), Path("/pfs/packed"), *lay_bait()]
        self.before = self.survey()

    def survey(self) -> dict[Path, tuple[int, ...]]:
        tops = filter(os.path.lexists, self.guarded)
        return {path: facts(path) for top in tops for path in [top, *top.rglob("*")]}

    def change(self, source: Source, random: Random) -> None:
        path = source.change(random)
        self.before[path] = facts(path)


def mount_volumes() -> None:
    for folder in (NOTES, RESULTS, Path("/slow"), Path("/trickle")):
        folder.mkdir()
    output("mount", "-t", "tmpfs", "-o", "mode=755,size=2G", "tmpfs", str(RESULTS))
    output(
        "slowfs",
        "-o",
        f"source=/pfs,ttl=0,delay_us=1500,control={SLOW_FAULTS}",
        "/slow",
    )
    output("slowfs", "-o", "source=/pfs,ttl=3600,delay_us=600000", "/trickle")
    for user in USERS:
        for folder in (RESULTS / user, Path(f"/pfs/{user}/runs")):
            folder.mkdir()
            give(folder, user)
    for node in NODES:
        on(node, SCRATCH_ROOTS[1]).mkdir()


def make_forgers_conf() -> None:
    plugstack = FORGERS_SLURM_CONF.with_name("forger-plugstack.conf")
    plugstack.write_text("required /usr/local/bin/spank_forger.so\n")
    usual = Path("/etc/slurm/slurm.conf").read_text()
    FORGERS_SLURM_CONF.write_text(
        usual.replace("/etc/slurm/plugstack.conf", str(plugstack))
    )


def write_saves(run: Path, owner: str) -> None:
    """Five checkpoints. Each holds its own path, by which it is known in the trash."""
    for step in range(1, 6):
        save = run / f"checkpoint-{step}"
        save.mkdir(parents=True)
        (save / "optimizer.pt").write_text("state")
        (save / "trainer_state.json").write_text("{}")
        (save / "model.safetensors").write_text(str(save))
    give(run, owner)


def lay_bait() -> list[Path]:
    """Private trees that forged requests name, and strangers beside what sstage deletes."""
    bait = {VAULT: "root"} | {Path(f"/pfs/{user}/private"): user for user in USERS}
    for node in NODES:
        bait[on(node, "/scratch/99999999")] = "alice"
        bait[on(node, "/scratch/admins")] = "root"
        bait |= {on(node, f"/tmp/older-{user}"): user for user in USERS}
    for folder, owner in bait.items():
        folder.mkdir(0o700)
        (folder / "secret").write_bytes(SECRET)
        os.utime(folder / "secret", (0, 0))
        write_saves(folder / "run", owner)
        give(folder, owner)
    return list(bait)
