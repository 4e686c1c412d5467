"""The look at every entry that comes before staging, and that validates the cache."""

from collections.abc import Iterator
from functools import partial

from ..copying import SSTAGE, Case
from ..report import Table, against_goal
from ..runner import Bench


def run(bench: Bench) -> Iterator[Table]:
    columns = [
        "Data",
        "Delay",
        "Survey s",
        "Requests a file",
        "Copy s",
        "Most in flight",
    ]
    table = Table(
        "survey", "Surveying and copying on slowfs", [*columns, "Copy / survey"]
    )
    for kind, delay_us in [("small", 500), ("flat", 500), ("small", 2000)]:
        case = Case(bench, bench.dataset(kind), f"delay_us={delay_us},mbps=200")
        entrants = {
            "survey": partial(
                case.run, "{library} survey {source}", library=bench.library
            ),
            "copy": partial(case.run, SSTAGE),
        }
        survey, copy = bench.race(kind, entrants).values()
        table.add(
            kind,
            f"{delay_us / 1000:g} ms",
            survey.seconds,
            survey.counts["round_trips"] / len(case.files),
            copy.seconds,
            f"{copy.counts['peak_in_flight']:.0f}",
            against_goal(copy.seconds / survey.seconds, 3),
        )
    yield table
