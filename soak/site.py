"""The site that the campaign runs on: volumes, config, sources, and what no job may touch."""

import hashlib
import math
import os
import shutil
import time
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from . import store
from .cluster import IS_EMULATED, NODES, SLOWDOWN, USERS, give, on, output, run, run_on

CONFIG = Path("/etc/slurm/sstage.toml")
SCRATCH_ROOTS = ("/scratch", "/scratch/second")
NOTES, VAULT = Path("/common/notes"), Path("/common/vault")
RESULTS = Path("/pfs/results" if IS_EMULATED else "/results")
# What the disks of dead nodes held. Nothing can bring that home.
DEAD_DISKS = Path("/run/dead-disks")
RESULTS_IN_SCRATCH = [
    f"{root}{job}/{source}"
    for root in ("", "second/")
    for job in ("[0-9]*", ".sstage/kept/*")
    for source in ("out", "ckpt")
]
EXCHANGE_PORTS = "61100-61163"
STALL_SECONDS = 8 * SLOWDOWN
CONTAINER = (
    "/var/cache/sstage/apptainer/bin/apptainer exec --userns --no-home --no-mount cwd"
)
CONTAINER += " --pwd / --bind /usr,/common /pfs/container"
# /slow, /steady and /trickle show /pfs. The first has faults; the last takes half a minute to copy from.
SLOW_FAULTS, SLOW_STATS = Path("/run/slow-faults"), Path("/slow/.slowfs-stats")
FORGERS_SLURM_CONF = Path("/etc/slurm/forger.conf")
SECRET = b"for its owner alone"


def config(
    enabled: bool = True, root: str = "/scratch", cache: str = "50%", requests: int = 64
) -> str:
    return f"""
        enabled = {str(enabled).lower()}
        scratch = {{ root = "{root}", stall_timeout = "{STALL_SECONDS}s", live_interval = "{SLOWDOWN}s" }}
        exchange = {{ ports = "{EXCHANGE_PORTS}" }}
        cache = {{ max_size = "{cache}", account = "keeper" }}
        volume = [
            {{ path = "/pfs", kind = "pfs" }},
            {{ path = "{RESULTS}", kind = "sfs" }},
            {{ path = "/slow", kind = "pfs", max_requests = {requests} }},
            {{ path = "/steady", kind = "pfs" }},
            {{ path = "/trickle", kind = "sfs", max_requests = 1 }},
            {{ path = "/datasets", kind = "dataset", cache = true, trusted_images = true }},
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

    def fill(self, random: Random, owner: str, files: int = 14) -> "Source":
        for number in range(files):
            name = f"{('a', 'a/deep', 'b')[number % 3]}/{number}.bin"
            data = random.randbytes(
                random.choice((16, 900, 5000, 30_000)) if number else 20_000 * files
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


def survey(tops: list[Path]) -> dict[Path, tuple[int, ...]]:
    there = filter(os.path.lexists, tops)
    return {path: facts(path) for top in there for path in [top, *top.rglob("*")]}


class Site:
    def __init__(self, random: Random) -> None:
        self.sources = {
            user: [
                Source(Path(f"/pfs/{user}/data/{n}")).fill(random, user)
                for n in range(3)
            ]
            for user in USERS
        }
        # Big enough that each of eight nodes reads a piece.
        self.wide = Source(Path("/pfs/packed/wide")).fill(random, "carol", 200)
        self.dataset = Source(Path("/pfs/datasets/images")).fill(random, "carol")
        # Its archives are made once, so it never changes.
        self.packed = Source(Path("/pfs/packed/tree")).fill(random, "carol")
        for kind in ("gztar", "zip"):
            shutil.make_archive(str(self.packed.path), kind, self.packed.path)
        self.relay = store.Relay()
        if not IS_EMULATED:
            fill_store(self.packed)
        mount_volumes()
        if IS_EMULATED:
            start_second_node()
        configure(config())
        # The kernel mounts carol's image for the others, and FUSE mounts the rest.
        for folder in ("/pfs/packed", "/pfs/datasets"):
            give(Path(folder), "carol")
        image = "/pfs/packed/tree.sqsh"
        run(
            "sstage", "pack", str(self.packed.path), image, user="carol"
        ).check_returncode()
        run("cp", image, "/pfs/datasets", user="carol").check_returncode()
        make_container()
        make_forgers_conf()
        self.guarded = [Path(f"/pfs/{user}/data") for user in USERS]
        self.guarded += [Path("/pfs/datasets"), Path("/pfs/packed")]
        private = {Path(f"/pfs/{user}/private"): user for user in USERS}
        self.guarded += lay_bait({VAULT: "root", **private})
        self.before = survey(self.guarded)
        self.touched: list[Path] = []
        for node in NODES:
            self.set_up(node)

    def set_up(self, node: str, has_jobs: bool = False) -> None:
        """A user's files in /tmp are spared only if they are older than the user's jobs."""
        on(node, SCRATCH_ROOTS[1]).mkdir(exist_ok=True)
        owners = strangers(node).items()
        bait = lay_bait(
            {p: user for p, user in owners if not (has_jobs and p.parent.name == "tmp")}
        )
        self.guarded += bait
        self.before |= survey(bait)

    def check(self, tops: list[Path]) -> None:
        """Notes what has been touched under `tops`, and guards them no longer."""
        now = survey(tops)
        known = (
            path for path in list(self.before) if any(map(path.is_relative_to, tops))
        )
        for path in sorted({*known, *now}):
            if self.before.pop(path, None) != now.get(path):
                self.touched.append(path)
        self.guarded = [top for top in self.guarded if top not in tops]

    def change(self, source: Source, random: Random) -> None:
        path = source.change(random)
        self.before[path] = facts(path)


def mount_volumes() -> None:
    for folder in (NOTES, DEAD_DISKS, *map(Path, ("/slow", "/steady", "/trickle"))):
        folder.mkdir()
    if not IS_EMULATED:
        RESULTS.mkdir()
        output("mount", "-t", "tmpfs", "-o", "mode=755,size=2G", "tmpfs", str(RESULTS))
    output(
        "slowfs",
        "-o",
        f"source=/pfs,ttl=0,delay_us=1500,control={SLOW_FAULTS}",
        "/slow",
    )
    output("slowfs", "-o", "source=/pfs,ttl=0,delay_us=1500", "/steady")
    output("slowfs", "-o", "source=/pfs,ttl=3600,delay_us=600000", "/trickle")
    for user in USERS:
        for folder in (RESULTS / user, Path(f"/pfs/{user}/runs")):
            folder.mkdir()
            give(folder, user)


def start_second_node() -> None:
    """It sees only the mounts that were there before it."""
    output("vm-host", "start-n2")
    own = "mount -o remount,size=128M tmpfs /scratch; mount -t tmpfs -o mode=1777 tmpfs /tmp"
    run_on("n2", "sh", "-ec", own).check_returncode()


def fill_store(source: Source) -> None:
    for name in source.history:
        store.put(f"s3://private/tree/{name}", (source.path / name).read_bytes())
    store.put("s3://public/tree.tar.gz", Path(f"{source.path}.tar.gz").read_bytes())


def make_container() -> None:
    """Its programs are the node's own, which `CONTAINER` binds."""
    image = Path("/pfs/container")
    for folder in ("etc", "tmp", "var/tmp", "usr", "common"):
        (image / folder).mkdir(parents=True)
    for name in ("bin", "lib", "lib64"):
        (image / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group"):
        shutil.copy(f"/etc/{name}", image / "etc")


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


def strangers(node: str) -> dict[Path, str]:
    """Trees that lie beside what sstage deletes, and their owners."""
    owners = {"/scratch/99999999": "alice", "/scratch/admins": "root"}
    owners |= {f"/tmp/older-{user}": user for user in USERS}
    return {on(node, path): owner for path, owner in owners.items()}


def lay_bait(bait: dict[Path, str]) -> list[Path]:
    for folder, owner in bait.items():
        folder.mkdir(0o700)
        (folder / "secret").write_bytes(SECRET)
        os.utime(folder / "secret", (0, 0))
        write_saves(folder / "run", owner)
        give(folder, owner)
    return list(bait)
