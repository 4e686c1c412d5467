"""Trains a nearest-mean classifier on Fashion-MNIST, with the standard library alone."""

import argparse
import gzip
import math
import socket
from pathlib import Path

PIXELS = 28 * 28
CLASSES = 10


def load(folder: Path, split: str, count: int) -> list[tuple[bytes, int]]:
    with gzip.open(folder / f"{split}-images-idx3-ubyte.gz") as file:
        pixels = file.read()[16:]
    with gzip.open(folder / f"{split}-labels-idx1-ubyte.gz") as file:
        labels = file.read()[8:]
    return [(pixels[i * PIXELS : (i + 1) * PIXELS], labels[i]) for i in range(count)]


def mean_image(images: list[bytes]) -> list[float]:
    return [sum(pixel) / len(images) for pixel in zip(*images)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    folder = parser.parse_args().data

    train, test = load(folder, "train", 10_000), load(folder, "t10k", 1_000)
    means = [mean_image([x for x, y in train if y == k]) for k in range(CLASSES)]

    def classify(image: bytes) -> int:
        return min(range(CLASSES), key=lambda k: math.dist(image, means[k]))

    accuracy = sum(classify(x) == y for x, y in test) / len(test)
    print(f"{socket.gethostname()}: trained from {folder}, accuracy {accuracy:.0%}")


if __name__ == "__main__":
    main()
