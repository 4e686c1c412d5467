"""Training runs. Job after job resumes one DEST, on any number of nodes."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from random import Random

from .cluster import IS_EMULATED, NODES, USERS, text
from .jobs import Job
from .site import RESULTS

JOBS_FOR_A_DEST = 6


def by_dest(jobs: list[Job]) -> dict[str, list[Job]]:
    runs = defaultdict(list)
    for job in (job for job in jobs if job.dest):
        runs[job.dest].append(job)
    return runs


def plan(jobs: list[Job], random: Random, number: int) -> Job:
    runs = by_dest(jobs).values()
    idle = [run[-1] for run in runs if len(run) < JOBS_FOR_A_DEST and run[-1].has_ended]
    if idle:
        return resume(idle[0].user, idle[0].dest, random, number, "training")
    user, in_bucket = random.choice(USERS), random.random() < 0.25 and not IS_EMULATED
    top = "s3://private" if in_bucket else RESULTS
    return resume(user, f"{top}/{user}/run-{number}", random, number, "training")


def resume(user: str, dest: str, random: Random, number: int, kind: str) -> Job:
    count = 1 if kind == "calm" else min(random.choice((1, 2, 2, 3, 4)), len(NODES))
    job = Job(number, user, kind, node_count=count, dest=dest)
    job.options = [f"--nodes={count}", f"--stage-out=ckpt:{dest}:resume+live"]
    if shunned := random.sample(NODES, max(0, len(NODES) - count - 1)):
        job.options.append(f"--exclude={','.join(shunned)}")
    if dest.startswith("/") and random.random() < 0.3:
        job.options.append(f"--prune-checkpoints={dest}:2")
    job.script = f"srun --kill-on-bad-exit soak-train {job.notes}"
    if random.random() < 0.5:
        job.script += (
            f" && srun sstage sync && : >{job.notes}/${{SLURM_RESTART_COUNT:-0}}.synced"
        )
    return job


def numbers(note: Path) -> list[int]:
    return [int(word) for word in note.name.split(".")[:-1]]


def torn_saves(jobs: list[Job], seen: Counter[str]) -> Iterator[str]:
    """A rank must find a marker, and beside it exactly the shards of the run that wrote that."""
    for job in jobs:
        for note in job.notes.glob("*.resumed"):
            step, *lines = text(note).splitlines()
            if step == "0":
                continue
            seen["saves resumed"] += 1
            markers = [line.split() for line in lines if line.startswith("marker")]
            whole = [
                f"shard {notes} {run} {step} {rank}".ljust(20_000)
                for _, notes, run, _, ranks in markers
                for rank in range(int(ranks))
            ]
            if (
                not whole
                or sorted(line for line in lines if line.startswith("shard")) != whole
            ):
                yield f"job {job.id} resumed a torn save, step {step}, in {note.stem}"


def lost_saves(jobs: list[Job], elsewhere: set[str]) -> Iterator[str]:
    """A run starts at the last save, unless that was never synced and is still to be had."""
    for dest, run in by_dest(jobs).items():
        # The save that the next run should start from, if it was made since the last start.
        floor, newest = 0, set[str]()
        newest_step = 0
        for job in run:
            starts = {
                (numbers(n)[0], int(text(n).split()[0]))
                for n in job.notes.glob("*.resumed")
            }
            for restart, start in sorted(starts):
                if start < floor:
                    yield f"job {job.id} resumed step {start} of {dest}, which had had {floor}"
                elif start < newest_step and not newest <= elsewhere:
                    yield f"job {job.id} resumed step {start} of {dest}, and {newest_step} is lost"
                saved = [
                    numbers(note)[1] for note in job.notes.glob(f"{restart}.*.saved")
                ]
                newest_step = max(saved, default=0)
                newest = {
                    f"shard {job.notes} {restart} {newest_step} {rank}"
                    for rank in range(job.node_count)
                }
                is_synced = (job.notes / f"{restart}.synced").exists()
                floor = max(start, newest_step * is_synced)
                # An unfinished save in a bucket gives way to the next of its name.
                newest_step *= dest.startswith("/")
