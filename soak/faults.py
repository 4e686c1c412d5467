"""The faults. Each says how often it hit: throwing one at an idle cluster proves nothing."""

import errno
import os
import re
import shutil
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from random import Random
from tempfile import mkdtemp

from . import site, store
from .campaign import Campaign
from .cluster import (
    IS_EMULATED,
    NODES,
    Process,
    ask_slurm,
    helpers,
    on,
    output,
    pids,
    run,
    syslog,
    text,
    within,
)
from .jobs import Job

Fault = Callable[[Campaign, Random], int]


def let_jobs_pass(campaign: Campaign, jobs: int, seconds: float) -> None:
    """Counted in jobs, so that a fault meets as many on a fast machine as on a slow one."""
    goal = campaign.next_number + jobs
    within(seconds, lambda: campaign.next_number >= goal)


def logged_during(symptom: str, fault: Callable[[Callable[[], object]], object]) -> int:
    """How many jobs ran into `fault`, going by what sstage logged. It is given a wait for the first."""
    earlier = len(syslog())

    def jobs() -> set[str]:
        lines = (line for line in syslog()[earlier:] if re.search(symptom, line))
        return {job for line in lines for job in re.findall(r"job=\d+", line)}

    fault(lambda: within(5, jobs, pause=0.2))
    return len(jobs())


def running(campaign: Campaign) -> list[Job]:
    live = list(campaign.live.values())
    return [
        job
        for job in live
        if job.state in ("PENDING", "RUNNING") and job.kind != "time-out"
    ]


def interrupt(command: list[str], campaign: Campaign, random: Random) -> int:
    for _ in range(5):
        time.sleep(random.random() / 2)
        for job in running(campaign)[-random.randint(1, 6) :][:1]:
            state = run("squeue", "-h", "-j", job.name, "-o", "%T").stdout.strip()
            if state.startswith("RUNNING"):
                job.traits.add(command[-1])
                return not run(*command, job.name.removesuffix("+0")).returncode
    return 0


def kill(is_target: Callable[[Process], bool], _: Campaign, random: Random) -> int:
    """Lies in wait, as most helpers live for a few milliseconds."""
    others = pids() - {str(process.pid) for process in helpers()}

    def strike() -> bool:
        for process in filter(is_target, helpers(others)):
            time.sleep(random.random() ** 3 / 30)
            with suppress(ProcessLookupError):
                if os.path.exists(f"/proc/{process.pid}/exe"):
                    os.kill(process.pid, signal.SIGKILL)
                    return True
        return False

    return within(3, strike, pause=0.04)


def stop_peer(_: Campaign, random: Random) -> int:
    earlier = pids()

    def strike() -> bool:
        for process in (
            each for each in helpers(earlier) if each.program == "exchange"
        ):
            with (
                suppress(ProcessLookupError),
                open(os.pidfd_open(process.pid)) as handle,
            ):
                signal.pidfd_send_signal(handle.fileno(), signal.SIGSTOP)
                time.sleep(random.choice((2, site.STALL_SECONDS + 2)))
                with suppress(ProcessLookupError):
                    signal.pidfd_send_signal(handle.fileno(), signal.SIGCONT)
                return True
        return False

    return within(5, strike, pause=0.05)


def cut_off(campaign: Campaign, random: Random) -> int:
    """Only the exchange's packets vanish, since Slurm itself would give up such a node."""
    nodes, first = set(random.sample(NODES, 2)), len(campaign.jobs)
    rule = ("sport", site.EXCHANGE_PORTS, "blackhole")
    for node in nodes:
        output("ip", "-netns", node, "rule", "add", *rule)
    let_jobs_pass(campaign, 12, 15)
    time.sleep(random.choice((0, 7)))
    for node in nodes:
        output("ip", "-netns", node, "rule", "del", *rule)
    return sum(
        "did not answer" in job.said() for job in campaign.jobs[max(0, first - 24) :]
    )


def lose_packets(campaign: Campaign, random: Random) -> int:
    """A short queue before a slow link drops much of each burst."""
    port = ("dev", random.choice(NODES), "root")
    output(
        "tc",
        "qdisc",
        "add",
        *port,
        "tbf",
        "rate",
        "20mbit",
        "burst",
        "8k",
        "limit",
        "12k",
    )
    let_jobs_pass(campaign, 12, 15)
    counts = output("tc", "-s", "qdisc", "show", *port)
    output("tc", "qdisc", "del", *port)
    return "dropped 0," not in counts


def kill_node(campaign: Campaign, random: Random) -> int:
    shared = {
        node for job in running(campaign) if job.node_count > 1 for node in job.nodes
    }
    with campaign.a_node(random, *sorted(shared)) as node:
        campaign.site.check(list(site.strangers(node)))
        was_busy = bool(ask_slurm("squeue", "-h", "-w", node))
        disk = os.open(on(node, "/scratch"), os.O_RDONLY)
        output("cluster-host", "kill-node", node)
        for job in list(campaign.live.values()):
            job.traits.add("a node died")
        for pattern in site.RESULTS_IN_SCRATCH:
            for folder in Path(f"/proc/self/fd/{disk}").glob(pattern):
                shutil.copytree(
                    folder,
                    f"{mkdtemp(dir=site.DEAD_DISKS)}/{folder.name}",
                    symlinks=True,
                )
        os.close(disk)
        time.sleep(random.choice((0, 3)))
        output("cluster-host", "boot-node", node)
        campaign.site.set_up(node, has_jobs=True)
    return was_busy


def fail_store(campaign: Campaign, random: Random) -> int:
    relay = campaign.site.relay
    before = relay.hits
    relay.chance, relay.fault = (
        random.choice((0.1, 0.3, 1)),
        random.choice(store.FAULTS),
    )
    within(5, lambda: relay.hits > before)
    time.sleep(random.choice((1, 2, site.STALL_SECONDS + 2)))
    relay.fault = ""
    return relay.hits > before


def restart_slurmd(campaign: Campaign, random: Random) -> int:
    with campaign.a_node(random) as node:
        was_busy = bool(ask_slurm("squeue", "-h", "-w", node))
        if IS_EMULATED:
            output("systemctl", "restart", "slurmd")
        else:
            output("cluster-host", "stop-slurmd", node)
            output("cluster-host", "start-slurmd", node)
    return was_busy


def reconfigure(campaign: Campaign, _: Random) -> int:
    ask_slurm("scontrol", "reconfigure")
    return bool(running(campaign))


def fill_scratch(with_files: bool, campaign: Campaign, random: Random) -> int:
    def fill(filler: Path, await_victim: Callable[[], object]) -> None:
        try:
            filler.mkdir()
            if with_files:
                for number in range(os.statvfs(filler).f_ffree + 1000):
                    os.mknod(f"{filler}/{number}")
            else:
                with (filler / "bytes").open("wb", buffering=0) as file:
                    disk = os.statvfs(filler)
                    size = max(1, disk.f_bavail * disk.f_frsize - (1 << 20))
                    os.posix_fallocate(file.fileno(), 0, size)
                    file.seek(size)
                    while file.write(bytes(4096)):
                        pass
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
        let_jobs_pass(campaign, 3, 8)
        await_victim()
        shutil.rmtree(filler, ignore_errors=True)

    with campaign.a_node(random) as node:
        symptom = "too little space|too few inodes|/scratch.*No space left"
        return logged_during(symptom, partial(fill, on(node, "/scratch/filler")))


def fill_dest(campaign: Campaign, random: Random) -> int:
    def fill(await_victim: Callable[[], object]) -> None:
        disk = os.statvfs(site.RESULTS)
        size = (disk.f_blocks - disk.f_bfree) * disk.f_frsize + random.randint(
            100_000, 200_000
        )
        # Results may arrive meanwhile, and tmpfs cannot shrink below them.
        run("mount", "-o", f"remount,size={size}", str(site.RESULTS))
        let_jobs_pass(campaign, 6, 10)
        await_victim()
        output("mount", "-o", "remount,size=2G", str(site.RESULTS))

    return logged_during("/results.*(No space left|full)", fill)


def hang_source(campaign: Campaign, random: Random) -> int:
    operations = random.choice(("read", "open", "readdir", "lookup"))
    site.SLOW_FAULTS.write_text(
        f"hang={operations}{random.choice(('', ',unkillable'))}"
    )
    # Some hangs end before stall_timeout, and some after.
    time.sleep(random.choice((2, site.STALL_SECONDS + 2)))
    # Others are in flight for a moment; a request that hangs is there at each look.
    is_held = not within(
        0.3, lambda: "\nin_flight 0\n" in text(site.SLOW_STATS), pause=0.03
    )
    site.SLOW_FAULTS.write_text("")
    return is_held


def fail_source(campaign: Campaign, random: Random) -> int:
    def fail(await_victim: Callable[[], object]) -> None:
        operations = random.choice(
            ("read", "open", "readdir", "read+open+opendir+readdir")
        )
        site.SLOW_FAULTS.write_text(
            f"fail={operations},every={random.choice((1, 1, 3, 10))}"
        )
        let_jobs_pass(campaign, 4, 8)
        await_victim()
        site.SLOW_FAULTS.write_text("")

    return logged_during("/slow.*I/O error", fail)


def change_source(campaign: Campaign, random: Random) -> int:
    inputs = [each for job in running(campaign) for each in job.inputs["main"]]
    fixed = (campaign.site.packed, campaign.site.wide)
    sources = [each.source for each in inputs if each.source not in fixed]
    for source in sources[-3:]:
        for _ in range(random.randint(1, 6)):
            campaign.site.change(source, random)
            time.sleep(random.random() / 20)
    return len(sources[-3:])


def damage_state(
    spoil: Callable[[str, Random], str], campaign: Campaign, random: Random
) -> int:
    with campaign.a_node(random) as node:
        return damage_a_file(spoil, node, random)


def damage_a_file(
    spoil: Callable[[str, Random], str], node: str, random: Random
) -> int:
    state = on(node, f"/var/lib/sstage/{node}")
    kinds = [(state, "jobs/*/job.json")] * 3 + [(state, "jobs/*/*/status.json")] * 2
    kinds += [
        (state, "ledger.json"),
        (state, "kept/*/note.json"),
        (state, "last-good.toml"),
    ]
    kinds += [(on(node, "/scratch/.sstage/cache"), "*/*/about.json")]
    random.shuffle(kinds)
    for folder, pattern in kinds:
        # What a job has just removed is no target.
        with suppress(FileNotFoundError, IndexError):
            with random.choice(sorted(folder.glob(pattern))).open("r+") as file:
                whole = file.read()
                if (spoilt := spoil(whole, random)) != whole:
                    file.seek(0)
                    file.truncate()
                    file.write(spoilt)
                    return 1
    return 0


def cut_short(whole: str, random: Random) -> str:
    return whole[: random.randint(0, len(whole))]


def make_newer(whole: str, _: Random) -> str:
    return whole.replace('"version":1,', '"version":99,', 1)


def edit_config(campaign: Campaign, random: Random) -> int:
    edits = (
        site.config(cache="0"),
        site.config(cache="1M"),
        site.config(requests=1),
        site.config(enabled=False),
        site.config(root=site.SCRATCH_ROOTS[1]),
    )
    return swap_config(campaign, random.choice(edits))


def break_config(campaign: Campaign, random: Random) -> int:
    good = site.config()
    broken = (
        (good[:-20], 0o644),
        (good + "colour = 1", 0o644),
        ("\0\x1b", 0o644),
        (good, 0o666),
    )
    return logged_during(
        "sstage.toml", lambda _: swap_config(campaign, *random.choice(broken))
    )


def swap_config(campaign: Campaign, text: str, mode: int = 0o644) -> int:
    site.configure(text, mode)
    were_running = bool(running(campaign))
    let_jobs_pass(campaign, 4, 4)
    site.configure(site.config())
    return were_running


def killing(program: str, **facts: bool) -> Fault:
    wanted = {"program": program, **facts}.items()
    return partial(kill, lambda process: wanted <= vars(process).items())


# By name: what the fault occupies while it lasts, and the fault.
FAULTS: dict[str, tuple[str, Fault]] = {
    "scancel": ("scancel", partial(interrupt, ["scancel"])),
    "requeue": ("requeue", partial(interrupt, ["scontrol", "requeue"])),
    "kill a copier": ("copy", killing("prolog", is_root=False)),
    "kill a supervisor or tidier": (
        "copy",
        killing("prolog", is_root=True, is_hook=False),
    ),
    "kill a prolog": ("prolog", killing("prolog", is_hook=True, is_for_task=False)),
    "kill a task's helper": (
        "prolog",
        killing("prolog", is_hook=True, is_for_task=True),
    ),
    "kill an epilog": ("epilog", killing("epilog", is_hook=True)),
    "kill an epilog's worker": ("epilog", killing("epilog", is_root=False)),
    "kill a pruner": ("pruner", killing("epilog-slurmctld", is_root=False)),
    "kill a peer": ("peer", killing("exchange")),
    "stop a peer": ("peer", stop_peer),
    "restart slurmd": ("slurm", restart_slurmd),
    "reconfigure": ("slurm", reconfigure),
    "scratch full of bytes": ("scratch", partial(fill_scratch, False)),
    "source hangs": ("slowfs", hang_source),
    "source returns EIO": ("slowfs", fail_source),
    "state cut short": ("state", partial(damage_state, cut_short)),
    "state from a newer version": ("state", partial(damage_state, make_newer)),
    "config edited": ("config", edit_config),
    "config broken": ("config", break_config),
}
# NFS may show a changed source late, and XFS has too many inodes to use up.
if not IS_EMULATED:
    FAULTS |= {
        "kill a download or upload": ("objects", killing("objects")),
        "cut nodes off": ("cut", cut_off),
        "lose packets": ("loss", lose_packets),
        "kill a node": ("node", kill_node),
        "object store fails": ("store", fail_store),
        "scratch full of inodes": ("scratch", partial(fill_scratch, True)),
        "source changes": ("sources", change_source),
        "DEST fills up": ("results", fill_dest),
    }
