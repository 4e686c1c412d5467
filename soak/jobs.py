"""The campaign's jobs: what each asks for, and what its tasks must therefore find."""

import time
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

from . import forgeries
from .cluster import USERS, give, run, text
from .site import FORGERS_SLURM_CONF, NOTES, RESULTS, VAULT, Site, Source, write_saves

KEEP = 2
# What an ordinary job draws from, beside its sources.
CHANCES = {"stage-out": 0.6, "prune": 0.1, "two nodes": 0.1, "step": 0.1}
ROUTES = ("private", "slow", "cache", "slow cache", "dataset", "glob", "tar", "zip")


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
    # "ordinary", "plain", "calm", "time-out", or a kind of forgery.
    kind: str
    options: list[str] = field(default_factory=list)
    script: str = ""
    env: dict[str, str] = field(default_factory=dict)
    # By the name of the step.
    inputs: dict[str, list[Input]] = field(default_factory=lambda: {"main": []})
    traits: set[str] = field(default_factory=set)
    id: int = 0
    state: str = "PENDING"
    submitted: float = 0.0
    said_at_submission: str = ""

    @property
    def notes(self) -> Path:
        return NOTES / str(self.number)

    @property
    def results(self) -> Path:
        return RESULTS / self.user / str(self.number)

    @property
    def saves(self) -> Path:
        return Path(f"/pfs/{self.user}/runs/{self.number}")

    def said(self) -> str:
        return self.said_at_submission + text(self.notes / "log")

    def task(self, step: str, seconds: float) -> str:
        return f"soak-task {self.notes} {step} {seconds:.2f}"

    def stage(self, step: str, inputs: list[Input]) -> str:
        self.inputs[step] = self.inputs["main"] + inputs
        return "--stage-to-scratch=" + ",".join(each.entry for each in inputs)

    def stage_out(self) -> None:
        self.traits.add("stage-out")
        self.options.append(f"--stage-out=out:{self.results}")

    def submit(self) -> bool:
        self.notes.mkdir()
        give(self.notes, self.user)
        if "prune" in self.traits:
            write_saves(self.saves, self.user)
        self.submitted = time.monotonic()
        usual = [
            "--parsable",
            "--time=30",
            f"--output={self.notes}/log",
            "--open-mode=append",
        ]
        command = ["sbatch", *usual, *self.options, f"--wrap={self.script}"]
        ran = run(*command, user=self.user, env=self.env)
        self.said_at_submission = ran.stderr
        self.id = 0 if ran.returncode else int(ran.stdout)
        return bool(self.id)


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
        request = forgeries.forge(kind, random, own, job.results, private)
        job.env = {"SLURM_CONF": str(FORGERS_SLURM_CONF), "FORGED": request}
        job.env["SLURM_SSTAGE_REQUEST"] = request
    elif kind == "time-out":
        # Slurm looks at time limits twice a minute, so the copy or the task must last.
        job.options.append(
            job.stage("main", [choose(0, random.choice(("trickle", "cache")))])
        )
        job.script = job.task("main", 600)
        job.stage_out()
    elif kind == "ordinary":
        job.options.append(
            job.stage("main", [choose(n) for n in range(random.randint(1, 3))])
        )
        job.traits = {
            trait for trait, chance in CHANCES.items() if random.random() < chance
        }
        if "stage-out" in job.traits:
            job.stage_out()
        if "prune" in job.traits:
            job.options.append(f"--prune-checkpoints={job.saves}:{KEEP}")
        if "two nodes" in job.traits:
            job.options.append("--nodes=2")
            job.script = f"srun {job.script}"
        if "step" in job.traits:
            job.script += (
                f" && srun {job.stage('step', [choose(9)])} {job.task('step', 0)}"
            )
    if "two nodes" not in job.traits:
        # Slurm would fill one node first.
        job.options.append(f"--nodelist=n{random.randint(1, 2)}")
    return job


def calm(site: Site, random: Random, number: int, user: str, node: str) -> Job:
    """For when the faults have stopped. It must work, by every route."""
    job = Job(number, user, "calm", [f"--nodelist={node}"])
    inputs = [
        choose_input(site, random, user, slot, route)
        for slot, route in enumerate(ROUTES)
    ]
    job.options.append(job.stage("main", inputs))
    job.script = job.task("main", 0)
    job.stage_out()
    return job
