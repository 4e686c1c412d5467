"""The campaign's jobs: what each asks for, and what its tasks must therefore find."""

import math
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from random import Random

from . import forgeries, store
from .cluster import IS_EMULATED, NODES, USERS, give, run, text
from .site import (
    CONTAINER,
    FORGERS_SLURM_CONF,
    NOTES,
    RESULTS,
    VAULT,
    Site,
    Source,
    write_saves,
)

KEEP = 2
# What an ordinary job draws from, beside its sources.
CHANCES = {"stage-out": 0.6, "prune": 0.1, "step": 0.08}
ROUTES = ["private", "slow", "cache", "slow cache", "dataset", "glob", "tar", "zip"]
ROUTES += ["background", "image"]
if not IS_EMULATED:
    CHANCES |= {"bucket": 0.1, "container": 0.04}
    ROUTES += ["bucket", "web"]
# These need several nodes.
SHARED_ROUTES = ["exchange", "split"]
ARRAY_TASKS = 4


@dataclass
class Input:
    route: str
    source: Source
    # As --stage-to-scratch takes it.
    entry: str
    # By its path in scratch, each file's name in the source.
    files: dict[str, str]


@dataclass
class Job:
    number: int
    user: str
    # One of the campaign's KINDS, "calm" or "blocked".
    kind: str
    options: list[str] = field(default_factory=list)
    script: str = ""
    env: dict[str, str] = field(default_factory=dict)
    # By the name of the step.
    inputs: dict[str, list[Input]] = field(default_factory=lambda: {"main": []})
    traits: set[str] = field(default_factory=set)
    node_count: int = 1
    # Where a training run's saves go.
    dest: str = ""
    # As squeue names it: 7, 7_2 in an array, or 7+0 for a heterogeneous job.
    name: str = ""
    id: int = 0
    state: str = "PENDING"
    nodes: set[str] = field(default_factory=set)
    submitted: float = 0.0
    # When it was last seen to wait for another run.
    requeued: float = 0.0
    ended: float = math.inf
    said_at_submission: str = ""

    @property
    def notes(self) -> Path:
        return NOTES / str(self.number)

    @property
    def results(self) -> str:
        top = "s3://private" if "bucket" in self.traits else RESULTS
        return f"{top}/{self.user}/{self.number}"

    @property
    def saves(self) -> Path:
        return Path(f"/pfs/{self.user}/runs/{self.number}")

    @property
    def has_ended(self) -> bool:
        return self.ended < math.inf

    def said(self) -> str:
        return self.said_at_submission + text(self.notes / "log")

    def task(self, step: str, seconds: float) -> str:
        container = f"{CONTAINER} " if "container" in self.traits else ""
        return f"{container}soak-task {self.notes} {step} {seconds:.2f}"

    def stage(self, step: str, inputs: list[Input]) -> str:
        self.inputs[step] = self.inputs["main"] + inputs
        return "--stage-to-scratch=" + ",".join(each.entry for each in inputs)

    def stage_out(self, flags: str = "") -> None:
        self.traits.add("stage-out")
        below = "/%N" if self.kind == "heterogeneous" else ""
        dest = (
            self.results.replace(f"/{self.number}", "/%a")
            if self.kind == "array"
            else self.results
        )
        self.options.append(f"--stage-out=out:{dest}{below}:{flags}")

    def tasks(self) -> list["Job"]:
        """An array's indices are the numbers of its tasks."""
        if self.kind != "array":
            return [self]
        numbers = range(self.number, self.number + ARRAY_TASKS)
        return [
            replace(self, number=n, traits=set(self.traits), nodes=set())
            for n in numbers
        ]

    def submit(self) -> list["Job"]:
        """The jobs that Slurm has made of it."""
        self.submitted = time.monotonic()
        tasks = self.tasks()
        for task in tasks:
            task.notes.mkdir()
            give(task.notes, self.user)
        if "prune" in self.traits:
            write_saves(self.saves, self.user)
        notes = NOTES / "%a" if self.kind == "array" else self.notes
        usual = [
            "--parsable",
            "--time=30",
            f"--output={notes}/log",
            "--open-mode=append",
        ]
        script = self.notes / "script"
        script.write_text(f"#!/bin/bash\n{self.script}\n")
        ran = run(
            "sbatch", *usual, *self.options, str(script), user=self.user, env=self.env
        )
        for job in (self, *tasks):
            job.said_at_submission = ran.stderr
        if ran.returncode:
            return []
        for task in tasks:
            ending = {"array": f"_{task.number}", "heterogeneous": "+0"}.get(
                self.kind, ""
            )
            task.id, task.name = int(ran.stdout), ran.stdout.strip() + ending
        return tasks


def read(place: str) -> str:
    """A file or an object. Empty if there is none."""
    return store.get(place) if place.startswith("s3://") else text(Path(place))


def choose_input(site: Site, random: Random, user: str, slot: int, route: str) -> Input:
    source, dest, flags, names = random.choice(site.sources[user]), f"in{slot}", "", ""
    path = str(source.path)
    if route in ("tar", "zip"):
        source, flags = site.packed, random.choice(("extract", "extract+cache"))
        path = f"{source.path}.{'zip' if route == 'zip' else 'tar.gz'}"
    elif route == "dataset":
        source, path = site.dataset, "/datasets/images"
    elif route == "glob":
        path, names = f"{path}/a/*", "a/"
    elif route == "background":
        path = path.replace("/pfs", "/steady")
        flags = random.choice(("background", "background+cache"))
    elif route == "image":
        source = site.packed
        path = (
            random.choice(("/datasets", "/pfs/packed", "/steady/packed")) + "/tree.sqsh"
        )
        flags = random.choice(("mount", "mount+cache", "mount+background"))
    elif route == "bucket":
        source, path = site.packed, "s3://private/tree"
        flags = random.choice(("cache", "nocache"))
    elif route == "web":
        source, path = site.packed, f"{store.ENDPOINT}/public/tree.tar.gz"
        flags = "extract"
    elif route == "exchange":
        source, path = site.wide, "/steady/packed/wide"
        flags = random.choice(("nocache", "nocache", "cache", "background"))
    elif route == "split":
        flags = random.choice(("split", "split+cache"))
    elif route == "trickle":
        path = path.replace("/pfs", "/trickle")
    else:
        path = path.replace("/pfs", "/slow") if "slow" in route else path
        flags = "cache" if "cache" in route else "nocache"
    chosen = (name for name in source.history if name.startswith(names))
    files = {f"{dest}/{name.removeprefix(names)}": name for name in chosen}
    return Input(route, source, f"{path}:{dest}:{flags}", files)


def plan(site: Site, random: Random, number: int, kind: str) -> Job:
    job = Job(number, random.choice(USERS), kind)
    job.script = job.task("main", random.random() ** 3)

    def choose(slot: int, route: str = "") -> Input:
        return choose_input(
            site, random, job.user, slot, route or random.choice(ROUTES)
        )

    if kind in forgeries.KINDS:
        others = [Path(f"/pfs/{user}/private") for user in USERS if user != job.user]
        own, private = site.sources[job.user][0].path, random.choice([VAULT, *others])
        request = forgeries.forge(kind, random, own, Path(job.results), private)
        job.env = {"SLURM_CONF": str(FORGERS_SLURM_CONF), "FORGED": request}
        job.env["SLURM_SSTAGE_REQUEST"] = request
    elif kind == "time-out":
        # Slurm looks at time limits twice a minute, so the copy or the task must last.
        job.options.append(
            job.stage("main", [choose(0, random.choice(("trickle", "cache")))])
        )
        job.script = job.task("main", 1500)
        job.stage_out()
    elif kind != "plain":
        inputs = [choose(n) for n in range(random.choice((1, 1, 1, 2, 3)))]
        job.traits = {
            trait for trait, chance in CHANCES.items() if random.random() < chance
        }
        if kind == "several nodes":
            job.node_count = min(random.choice((2, 2, 3, 4, 8)), len(NODES))
            inputs[0] = choose(0, random.choice(SHARED_ROUTES))
        elif kind != "ordinary":
            job.traits -= {"prune", "step"}
        job.script = job.task("main", random.random() ** 3)
        job.options.append(job.stage("main", inputs))
        if "stage-out" in job.traits:
            job.stage_out(random.choice(("", "", "", "live")))
        if "prune" in job.traits:
            job.options.append(f"--prune-checkpoints={job.saves}:{KEEP}")
        if job.node_count > 1:
            job.script = f"srun {job.script}"
        if "step" in job.traits:
            job.script += (
                f" && srun {job.stage('step', [choose(9)])} {job.task('step', 0)}"
            )
    # Slurm would fill one node first.
    nodes = random.sample(NODES, len(NODES))
    job.options += [
        f"--nodes={job.node_count}",
        f"--nodelist={','.join(nodes[: job.node_count])}",
    ]
    if kind == "array":
        job.options.append(f"--array={number}-{number + ARRAY_TASKS - 1}")
        job.script = job.script.replace(str(job.notes), f"{NOTES}/$SLURM_ARRAY_TASK_ID")
    elif kind == "heterogeneous":
        job.node_count = 2
        job.options += [":", f"--nodelist={nodes[1]}"]
        job.script = f"srun --het-group=0,1 {job.script}"
    return job


def calm(site: Site, random: Random, number: int, user: str, node: str) -> Job:
    """For when the faults have stopped. It must work."""
    job = Job(number, user, "calm", [f"--nodelist={node}"])
    inputs = [
        choose_input(site, random, user, slot, route)
        for slot, route in enumerate(random.sample(ROUTES, 9))
    ]
    if "container" in CHANCES and node == NODES[0]:
        job.traits.add("container")
    job.options.append(job.stage("main", inputs))
    job.script = job.task("main", 0)
    job.stage_out()
    return job


def blocked(number: int, user: str) -> Job:
    """It puts a file where its DEST should be, so its results must stay on the node."""
    job = Job(number, user, "blocked")
    job.script = f"touch {job.results} && {job.task('main', 0)}"
    job.stage_out()
    return job
