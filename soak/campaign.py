"""Keeps a dozen jobs in the queue, and follows each to its end."""

import time
from collections import Counter
from random import Random

from .cluster import ask_slurm, run, within
from .jobs import Job
from .site import Site

IN_FLIGHT = 12
# No job has work for nearly this long.
PATIENCE = 300


class Campaign:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.site = Site(self.random("site"))
        self.jobs: list[Job] = []
        self.live: dict[int, Job] = {}
        self.refused = 0
        self.drains: list[str] = []
        self.thrown: Counter[str] = Counter()
        self.hits: Counter[str] = Counter()
        self.next_look_at_nodes = 0.0

    def random(self, purpose: str) -> Random:
        """One for each job and fault, so that the order of events changes no choice."""
        return Random(f"{self.seed} {purpose}")

    @property
    def next_number(self) -> int:
        return len(self.jobs) + self.refused

    def submit(self, job: Job) -> None:
        if not job.submit():
            self.refused += 1
            time.sleep(0.3)
            return
        self.jobs.append(job)
        self.live[job.id] = job

    def await_room(self) -> None:
        def has_room() -> bool:
            return sum(job.kind != "time-out" for job in self.live.values()) < IN_FLIGHT

        self.look()
        while not has_room():
            time.sleep(0.1)
            self.look()

    def await_all(self) -> None:
        within(2 * PATIENCE, lambda: not self.look(), pause=0.3)
        self.look_at_nodes()

    def look(self) -> int:
        """Notes how the jobs stand, and says how many have yet to end."""
        if not self.live:
            return 0
        ids = ",".join(map(str, self.live))
        for line in ask_slurm(
            "squeue", "-h", "-t", "all", "-j", ids, "-o", "%i %T %r"
        ).splitlines():
            job_id, state, reason = line.split(" ", 2)
            self.follow(self.live[int(job_id)], state, reason)
        if time.monotonic() > self.next_look_at_nodes:
            self.look_at_nodes()
        return len(self.live)

    def follow(self, job: Job, state: str, reason: str) -> None:
        job.state = state
        if state not in ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING"):
            del self.live[job.id]
        elif time.monotonic() > job.submitted + PATIENCE:
            job.state = f"stuck in {state} ({reason})"
            run("scancel", str(job.id))
            del self.live[job.id]
        elif state == "PENDING" and reason == "BeginTime":
            job.traits.discard("cut short")
            # A requeued job would wait two minutes. Within a second, its credential is revoked.
            if "hurried" not in job.traits:
                job.traits.add("hurried")
                run("scontrol", "update", f"JobId={job.id}", "StartTime=now+3")
        elif state == "PENDING" and "held" in reason.lower():
            run("scontrol", "release", str(job.id))
        elif state == "RUNNING":
            job.traits.discard("hurried")
            if job.kind == "time-out":
                self.cut_time_short(job)

    def cut_time_short(self, job: Job) -> None:
        if "cut short" not in job.traits:
            if not run(
                "scontrol", "update", f"JobId={job.id}", "EndTime=now+3"
            ).returncode:
                job.traits.add("cut short")

    def look_at_nodes(self) -> None:
        self.next_look_at_nodes = time.monotonic() + 3
        for line in ask_slurm(
            "sinfo", "-h", "-N", "-t", "drain,down", "-o", "%N %E"
        ).splitlines():
            self.drains.append(line)
            run("scontrol", "update", f"NodeName={line.split()[0]}", "State=RESUME")
