"""Saves as a training job does, each rank its own shard, and prints each pause in seconds."""

import argparse
import os
import time
from pathlib import Path

BLOCK = 4 << 20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--bytes", type=int, required=True)
    parser.add_argument("--saves", type=int, required=True)
    parser.add_argument("--every", type=float, required=True, help="seconds")
    parser.add_argument("--barriers", type=Path, required=True)
    parser.add_argument("--fsync", action="store_true")
    args = parser.parse_args()
    rank, ranks = int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"])
    block = os.urandom(BLOCK)

    def wait_for_all(name: str) -> None:
        (args.barriers / f"{name}-{rank}").touch()
        while not all((args.barriers / f"{name}-{n}").exists() for n in range(ranks)):
            time.sleep(0.001)

    for step in range(1, args.saves + 1):
        time.sleep(args.every if step > 1 else 0)
        wait_for_all(f"begun-{step}")
        began = time.monotonic()
        save = args.folder / f"step_{step}"
        save.mkdir(parents=True, exist_ok=True)
        with (save / f"rank-{rank}.bin").open("wb") as shard:
            for _ in range(args.bytes // BLOCK):
                shard.write(block)
            if args.fsync:
                os.fsync(shard.fileno())
        wait_for_all(f"saved-{step}")
        if rank == 0:
            (save / "_CHECKPOINT_METADATA").write_text("{}")
            (args.folder / "latest").write_text(save.name)
            print(time.monotonic() - began, flush=True)


if __name__ == "__main__":
    main()
