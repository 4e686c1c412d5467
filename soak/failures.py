"""Finds jobs that failed through no fault of their own, nor of their storage."""

import re
from collections import Counter
from collections.abc import Iterator

from . import audit, forgeries
from .campaign import Campaign
from .cluster import syslog
from .jobs import Job

FULL = "too little space|too few inodes|No space left|came first and needs the room"
KILLED = "was killed|SIGKILL"
DAMAGED = "damaged|this sstage reads up to"
# The job's own srun could not reach a daemon, and sstage had no part in that.
SLURM_ALONE = (
    r"(?s)\A(?!.*sstage: error).*srun: error: (Unable to|Task launch|Node failure)"
)
# What a job's log must say for a fault in its lifetime to explain its failure. No fault of the
# exchange is here, as none may fail a job.
SYMPTOMS = {
    "kill a copier": KILLED,
    "kill a supervisor or tidier": KILLED,
    "kill a prolog": KILLED,
    "kill a task's helper": "the wait for the job's data was cut short",
    "kill a download or upload": KILLED,
    "scratch full of bytes": FULL,
    "scratch full of inodes": FULL,
    "DEST fills up": "/results.*(No space left|full)",
    "source hangs": "/slow.*no progress|no progress.*/slow",
    "source returns EIO": "/slow.*I/O error",
    "source changes": "chang",
    "object store fails": "(s3|http)://",
    "state cut short": DAMAGED,
    "state from a newer version": DAMAGED,
    "config edited": "config changed while the job was starting",
    "config broken": "sstage.toml",
    "reconfigure": SLURM_ALONE,
    "restart slurmd": SLURM_ALONE,
    "kill a node": SLURM_ALONE,
}


def cause(campaign: Campaign, job: Job) -> str | None:
    if job.state == "CANCELLED" and "scancel" in job.traits:
        return "scancel"
    if job.kind == "time-out" and job.state == "TIMEOUT":
        return "its time limit"
    if audit.was_warned(job):
        return "sstage switched off"
    said = job.said()
    for name, began, ended in campaign.faults:
        met = began < job.ended and job.submitted < ended
        if met and name in SYMPTOMS and re.search(SYMPTOMS[name], said):
            return name
    return None


def needless(campaign: Campaign, seen: Counter[str]) -> Iterator[str]:
    for job in campaign.jobs + campaign.refused:
        if job.state.startswith("stuck"):
            yield f"job {job.id} was {job.state}"
        elif job.state == "COMPLETED" or job.kind in forgeries.KINDS:
            continue
        elif job.kind == "plain" and job.state == "FAILED" and "sstage" in job.said():
            yield f"job {job.id} asked for nothing, and failed"
        elif name := cause(campaign, job):
            seen[f"ended by: {name}"] += 1
        elif job.id:
            yield f"job {job.id} is {job.state}, and no fault explains that"
        else:
            yield f"sbatch refused {job.options}: {job.said()!r}"
    yield from (line for line in syslog() if "internal error" in line)
