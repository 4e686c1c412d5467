"""Trains a softmax classifier on several nodes, with the standard library alone.

Each rank computes the gradient of its own batch, and owns one slice of the weights and
their momentum. The result depends only on the number of ranks and of steps.

A save has the names of Orbax and DeepSpeed, which sstage knows:

    step_N/rank-R.json            written by rank R, on its own node
    step_N/_CHECKPOINT_METADATA   written by rank 0 once all ranks have saved
    latest                        written by rank 0 last; it names the save to resume from
"""

import argparse
import json
import math
import os
import random
import socket
import subprocess
import time
from dataclasses import asdict, dataclass
from pathlib import Path

CLASSES, FEATURES, BATCH = 10, 32, 8
SIZE = CLASSES * FEATURES
RATE, MOMENTUM, NOISE = 0.002, 0.9, 2.0
MARKER = "_CHECKPOINT_METADATA"
CONNECT_SECONDS = 300

Vector = list[float]


class Ranks:
    """The tasks of one srun, which talk through rank 0."""

    def __init__(self) -> None:
        self.rank = int(os.environ["SLURM_PROCID"])
        self.count = int(os.environ["SLURM_NTASKS"])
        port = 20_000 + int(os.environ["SLURM_JOB_ID"]) % 10_000
        links = self._accept(port) if self.rank == 0 else [self._connect(port)]
        self.peers = [link.makefile("rw", buffering=1) for link in links]

    def _accept(self, port: int) -> list[socket.socket]:
        with socket.create_server(("", port)) as server:
            server.settimeout(CONNECT_SECONDS)
            return [server.accept()[0] for _ in range(1, self.count)]

    def _connect(self, port: int) -> socket.socket:
        hosts = ["scontrol", "show", "hostnames", os.environ["SLURM_STEP_NODELIST"]]
        first = subprocess.check_output(hosts, text=True).split()[0]
        deadline = time.monotonic() + CONNECT_SECONDS
        while True:
            try:
                return socket.create_connection((first, port))
            except ConnectionRefusedError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)

    def gather(self, own: Vector) -> list[Vector]:
        """Gives each rank the vectors of all, in the order of their ranks."""
        parts = [(self.rank, own)]
        if self.rank == 0:
            parts = sorted(parts + [part for at in self._receive() for part in at])
            self._send(parts)
        else:
            self._send(parts)
            parts = self._receive()[0]
        return [vector for _, vector in parts]

    def _send(self, parts: list[tuple[int, Vector]]) -> None:
        line = json.dumps(parts) + "\n"
        for peer in self.peers:
            peer.write(line)

    def _receive(self) -> list[list[tuple[int, Vector]]]:
        lines = [peer.readline() for peer in self.peers]
        if not all(line.endswith("\n") for line in lines):
            raise SystemExit(f"rank {self.rank} has lost another rank")
        return [[(rank, part) for rank, part in json.loads(line)] for line in lines]


@dataclass
class Shard:
    step: int
    weights: Vector
    velocity: Vector


def centre(label: int) -> Vector:
    draw = random.Random(label)
    return [draw.gauss(0, 1) for _ in range(FEATURES)]


CENTRES = [centre(label) for label in range(CLASSES)]


def loss_and_gradient(weights: Vector, seed: str) -> tuple[float, Vector]:
    """Draws a batch of points around the centres. The seed alone decides which."""
    draw, loss, gradient = random.Random(seed), 0.0, [0.0] * SIZE
    rows = [weights[k * FEATURES : (k + 1) * FEATURES] for k in range(CLASSES)]
    for _ in range(BATCH):
        label = draw.randrange(CLASSES)
        point = [draw.gauss(mean, NOISE) for mean in CENTRES[label]]
        odds = [math.exp(sum(w * x for w, x in zip(row, point))) for row in rows]
        total = sum(odds)
        loss -= math.log(odds[label] / total) / BATCH
        for k in range(CLASSES):
            error = (odds[k] / total - (k == label)) / BATCH
            for i, x in enumerate(point):
                gradient[k * FEATURES + i] += error * x
    return loss, gradient


def load(folder: Path, ranks: Ranks, size: int) -> Shard:
    if not (folder / "latest").exists():
        return Shard(0, [0.0] * size, [0.0] * size)
    newest = folder / (folder / "latest").read_text().strip()
    saved_by = json.loads((newest / MARKER).read_text())["ranks"]
    if saved_by != ranks.count:
        raise SystemExit(f"{newest} is for {saved_by} ranks, not {ranks.count}")
    return Shard(**json.loads((newest / f"rank-{ranks.rank}.json").read_text()))


def write(path: Path, text: str) -> None:
    """The file appears whole or not at all."""
    temporary = path.with_name(f"{path.name}.tmp")
    temporary.write_text(text)
    temporary.replace(path)


def save(folder: Path, ranks: Ranks, shard: Shard) -> None:
    place = folder / f"step_{shard.step}"
    place.mkdir(parents=True, exist_ok=True)
    write(place / f"rank-{ranks.rank}.json", json.dumps(asdict(shard)))
    # Rank 0 must not mark the save before the others have written theirs.
    ranks.gather([])
    if ranks.rank == 0:
        write(place / MARKER, json.dumps({"ranks": ranks.count}))
        write(folder / "latest", place.name)


def main() -> None:
    parser = argparse.ArgumentParser(
        description="Trains a softmax classifier on several nodes.",
        epilog="@FILE reads more options from FILE, one a line, at each start.",
        fromfile_prefix_chars="@",
    )
    parser.add_argument("--save", type=Path, required=True, metavar="DIR")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--save-every", type=int, default=100, metavar="STEPS")
    parser.add_argument(
        "--pause", type=float, default=0.1, help="seconds a step, as if on a GPU"
    )
    args = parser.parse_args()

    ranks = Ranks()
    own = range(ranks.rank, SIZE, ranks.count)
    shard = load(args.save, ranks, len(own))
    if any(step != [shard.step] for step in ranks.gather([shard.step])):
        raise SystemExit("the ranks have loaded different saves")
    if ranks.rank == 0:
        run = os.environ.get("SLURM_RESTART_COUNT", "0")
        print(f"run {run} starts at step {shard.step}", flush=True)

    while shard.step < args.steps:
        slices = ranks.gather(shard.weights)
        weights = [slices[i % ranks.count][i // ranks.count] for i in range(SIZE)]
        loss, gradient = loss_and_gradient(weights, f"{shard.step} {ranks.rank}")
        gradients = ranks.gather(gradient)
        for at, i in enumerate(own):
            mean = sum(each[i] for each in gradients) / ranks.count
            shard.velocity[at] = MOMENTUM * shard.velocity[at] + mean
            shard.weights[at] -= RATE * shard.velocity[at]
        shard.step += 1
        time.sleep(args.pause)
        if shard.step % args.save_every == 0 or shard.step == args.steps:
            save(args.save, ranks, shard)
            if ranks.rank == 0:
                print(f"saved step {shard.step}, loss {loss:.3f}", flush=True)


if __name__ == "__main__":
    main()
