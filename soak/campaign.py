"""Keeps the queue filled, and follows each to its end."""

import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from random import Random
from threading import Lock

from .cluster import NODES, SLOWDOWN, ask_slurm, run, within
from .jobs import Job
from .site import Site

IN_FLIGHT = 3 * len(NODES)
# No run of a job has work for nearly this long.
PATIENCE = 300
ALIVE = ("PENDING", "CONFIGURING", "RUNNING", "COMPLETING")


def node_names(short: str) -> set[str]:
    """`n[1-3,5]` has four."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", short)
    return {
        f"n{n}" for low, high in spans for n in range(int(low), int(high or low) + 1)
    }


class Campaign:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.site = Site(self.random("site"))
        self.jobs: list[Job] = []
        self.live: dict[str, Job] = {}
        self.refused: list[Job] = []
        self.next_number = 0
        # Each fault's name, start and end.
        self.faults: list[tuple[str, float, float]] = []
        self.node_locks = {node: Lock() for node in NODES}
        self.drains: list[str] = []
        self.thrown: Counter[str] = Counter()
        self.hits: Counter[str] = Counter()
        self.next_look_at_nodes = 0.0

    def random(self, purpose: str) -> Random:
        """One for each job and fault, so that the order of events changes no choice."""
        return Random(f"{self.seed} {purpose}")

    @contextmanager
    def a_node(self, random: Random, *wanted: str) -> Iterator[str]:
        """One that no other fault kills meanwhile."""
        free = [node for node in wanted or NODES if not self.node_locks[node].locked()]
        node = random.choice(free or wanted or NODES)
        with self.node_locks[node]:
            yield node

    def submit(self, job: Job) -> None:
        self.next_number += len(job.tasks())
        made = job.submit()
        if not made:
            job.ended = time.monotonic()
            self.refused.append(job)
            time.sleep(0.3)
        self.jobs += made
        self.live |= {each.name: each for each in made}

    def await_room(self) -> None:
        def has_room() -> bool:
            return sum(job.kind != "time-out" for job in self.live.values()) < IN_FLIGHT

        while not has_room():
            time.sleep(0.2 * SLOWDOWN)
            self.look()

    def await_all(self) -> None:
        within(2 * PATIENCE, lambda: not self.look(), pause=0.3)
        self.look_at_nodes()

    def look(self) -> int:
        """Notes how the jobs stand, and says how many have yet to end."""
        if not self.live:
            return 0
        ids = ",".join({re.split("[_+]", name)[0] for name in self.live})
        asked = (
            "squeue",
            "-h",
            "--array",
            "-t",
            "all",
            "-j",
            ids,
            "-o",
            "%i|%A|%N|%T|%r",
        )
        rows = [line.split("|") for line in ask_slurm(*asked).splitlines()]
        # A heterogeneous job lasts as long as its second component does.
        lasting = {row[0].replace("+1", "+0") for row in rows if row[3] in ALIVE}
        for name, job_id, nodes, state, reason in rows:
            if job := self.live.get(name.replace("+1", "+0")):
                job.nodes |= node_names(nodes)
            if job and name == job.name:
                job.id = int(job_id)
                is_ending = state not in ALIVE and name in lasting
                self.follow(job, "COMPLETING" if is_ending else state, reason)
        if time.monotonic() > self.next_look_at_nodes:
            self.look_at_nodes()
        return len(self.live)

    def follow(self, job: Job, state: str, reason: str) -> None:
        job.state = state
        if state not in ALIVE:
            self.live.pop(job.name).ended = time.monotonic()
        elif time.monotonic() > max(job.submitted, job.requeued) + PATIENCE * SLOWDOWN:
            job.state = f"stuck in {state} ({reason})"
            run("scancel", job.name)
            self.live.pop(job.name).ended = time.monotonic()
        elif state == "PENDING" and reason == "BeginTime":
            job.traits.discard("cut short")
            # A requeued job would wait two minutes. Within a second, its credential is revoked.
            if time.monotonic() > job.requeued + 10:
                job.requeued = time.monotonic()
                run("scontrol", "update", f"JobId={job.id}", "StartTime=now+3")
        elif state == "PENDING" and "held" in reason.lower():
            run("scontrol", "release", str(job.id))
        elif state == "RUNNING" and job.kind == "time-out":
            self.cut_time_short(job)

    def cut_time_short(self, job: Job) -> None:
        if "cut short" not in job.traits:
            if not run(
                "scontrol", "update", f"JobId={job.id}", "EndTime=now+3"
            ).returncode:
                job.traits.add("cut short")

    def look_at_nodes(self) -> None:
        self.next_look_at_nodes = time.monotonic() + 3 * SLOWDOWN
        for line in ask_slurm(
            "sinfo", "-h", "-N", "-t", "drain,down", "-o", "%N %E"
        ).splitlines():
            # The campaign's own doing.
            if line.endswith(" killed"):
                continue
            self.drains.append(line)
            run("scontrol", "update", f"NodeName={line.split()[0]}", "State=RESUME")
