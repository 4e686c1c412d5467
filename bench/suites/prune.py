"""Plans a prune of many runs on slowfs."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from ..report import Table
from ..runner import Bench, Run, measure

RUNS = 10_000
SAVES = 5
KEEP = 3
WEIGHT_BYTES = 1 << 30
GOAL_SECONDS = 30


def make_runs(top: Path, runs: int) -> None:
    """Hugging Face runs whose weights are sparse, and whose best save is the oldest."""
    for run in range(runs):
        for step in range(1, SAVES + 1):
            save = top / f"group-{run % 100}/run-{run}/checkpoint-{step}00"
            save.mkdir(parents=True)
            for name in ("model.safetensors", "optimizer.pt"):
                with (save / name).open("wb") as weights:
                    weights.truncate(WEIGHT_BYTES)
            (save / "trainer_state.json").write_text(
                '{"best_model_checkpoint": "checkpoint-100"}'
            )


def on_slowfs(bench: Bench, top: Path, script: str) -> Run:
    with bench.slowfs(top, "delay_us=500") as slowfs:
        result = measure(
            script, sstage=bench.sstage, top=slowfs.path, out=bench.work / "listing"
        )
        result.counts = slowfs.counters()
    return result


def run(bench: Bench) -> Iterator[Table]:
    runs = max(100, round(RUNS * bench.scale))
    plan = "{sstage} prune {top} --dry-run --json --ignore-jobs >{out}"
    with bench.disk() as disk:
        top = disk / "runs"
        make_runs(top, runs)
        ours = bench.race("prune", {"sstage": partial(on_slowfs, bench, top, plan)})[
            "sstage"
        ]
        planned = json.loads((bench.work / "listing").read_text())["runs"]
        # One request at a time takes time in proportion to the tree, so `du` gets a hundredth.
        du_seconds = 100 * on_slowfs(bench, top, "du -s {top}/group-0 >{out}").seconds
    removals = sum(
        save["fate"] == "remove" for each in planned for save in each["saves"]
    )
    if removals != runs * (SAVES - KEEP - 1):
        raise SystemExit(f"bench: the plan removes {removals} saves of {runs} runs")

    columns = [
        "Runs",
        "Seconds",
        "`du` / sstage",
        "Requests a run",
        "Bytes read a run",
        "MB",
    ]
    table = Table("prune", f"Planning a prune on slowfs, {SAVES} saves a run", columns)
    verdict = "meets" if ours.seconds < GOAL_SECONDS * runs / RUNS else "misses"
    table.add(
        f"{runs:,}",
        f"{ours.seconds:.1f} ({verdict} {GOAL_SECONDS * runs / RUNS:g})",
        f"{du_seconds / ours.seconds:.0f}x",
        ours.counts["round_trips"] / runs,
        ours.counts["bytes_read"] / runs,
        ours.peak_mb,
    )
    yield table
