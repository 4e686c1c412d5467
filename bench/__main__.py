"""Runs the suites and prints their tables. It needs root, and a mount namespace of its own."""

import argparse
import importlib
import pkgutil
import tempfile
import time
from pathlib import Path

from . import suites
from .report import publish
from .runner import REPOSITORY, Bench, note


def main() -> None:
    names = [module.name for module in pkgutil.iter_modules(suites.__path__)]
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    parser.add_argument(
        "only", nargs="*", metavar="SUITE", help=f"of {', '.join(names)}"
    )
    parser.add_argument("--target", type=Path, default=REPOSITORY / "target")
    parser.add_argument(
        "--scale", type=float, default=1.0, help="multiplies every dataset"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--dir", default="/var/tmp", help="on a local disk with 20 GB free"
    )
    parser.add_argument(
        "--publish", action="store_true", help="update docs/performance.md"
    )
    args = parser.parse_args()
    for unknown in set(args.only) - set(names):
        parser.error(f"there is no suite {unknown}: choose from {', '.join(names)}")

    with tempfile.TemporaryDirectory(prefix="sstage-bench-", dir=args.dir) as work:
        bench = Bench(Path(work), args.target.resolve(), args.scale, args.rounds)
        for name in args.only or names:
            began = time.monotonic()
            for table in importlib.import_module(f"{suites.__name__}.{name}").run(
                bench
            ):
                print(f"\n{table.markdown(bench.conditions())}\n", flush=True)
                table.draw(bench.target / "bench")
                if args.publish:
                    publish(table, bench.conditions(), REPOSITORY / "docs")
            note(f"{name} took {time.monotonic() - began:.0f} s")


main()
