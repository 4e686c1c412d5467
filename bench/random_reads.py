"""Four processes read a list of files below a directory, twice. Prints the files a second of each pass."""

import multiprocessing
import random
import sys
import time
from pathlib import Path

READERS = 4


def read(paths: list[str]) -> None:
    for path in paths:
        with open(path, "rb", buffering=0) as file:
            file.readall()


if __name__ == "__main__":
    paths = [
        f"{sys.argv[1]}/{name}" for name in Path(sys.argv[2]).read_text().splitlines()
    ]
    with multiprocessing.Pool(READERS) as pool:
        for seed in (1, 2):
            random.Random(seed).shuffle(paths)
            began = time.monotonic()
            pool.map(read, [paths[first::READERS] for first in range(READERS)])
            print(len(paths) / (time.monotonic() - began))
