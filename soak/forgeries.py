"""Requests that the plugin in sbatch would never send."""

import json
from pathlib import Path
from random import Random

KINDS = ("another user's path", "..", "huge values", "bytes that are not UTF-8")


def forge(kind: str, random: Random, own: Path, results: Path, private: Path) -> str:
    """`own` is a source of the forger's, and `private` a tree that they cannot enter."""

    def request(**parts: object) -> str:
        return json.dumps({"version": 1, **parts}, ensure_ascii=False, default=str)

    def stage(
        source: object, dest: str = "in0", **flags: object
    ) -> list[dict[str, object]]:
        return [{"source": source, "dest": dest, **flags}]

    def out(source: str, dest: object) -> list[dict[str, object]]:
        return [{"source": source, "dest": dest}]

    stranger = "../99999999"
    choices = (
        [
            request(stage=stage(private), out=out(".", results)),
            request(stage=stage(private, cache=True), out=out(".", results)),
            request(stage=stage(private / "*", glob=True), out=out(".", results)),
            request(out=out("out", private / "planted"), log=private / "secret"),
            request(
                out=out("out", private / "run"), prune=[{"dir": private, "keep": 1}]
            ),
        ],
        [
            request(stage=stage(own, f"{stranger}/planted")),
            request(stage=stage(own, "%25x/99999999/planted"), names={"name": ".."}),
            request(stage=stage(own, "%2E%2E/99999999/planted")),
            request(stage=stage(own, str(private / "planted"))),
            request(out=out(stranger, results)),
            request(out=out("out", f"{results}/../../..{private}/planted")),
        ],
        [
            request(stage=[stage(own, f"in0/{n}")[0] for n in range(600)]),
            request(stage=stage("/" + "x" * 110_000)),
            # Not in one job: it would be kept, and a few such would take all the inodes.
            request(stage=stage(own, "d/" * 3000)),
            request(out=out("out", f"{results}{'/d' * 3000}")),
            request(stage=stage(own, "%25" + "9" * 40 + "j", exclude=["{a," * 5000])),
            request(prune=[{"dir": results, "keep": 2**64}]),
            request(version=2**31),
            '{"version":1,"stage":' + "[" * 50_000,
        ],
        [
            request(stage=stage("/pfs/\udcff\udcfe")),
            request(
                stage=stage("/pfs/%FF%0A%1B[2J"), out=out("out", f"{results}/%FF%0A")
            ),
            request(stage=stage(own, "in0/%FF%C0"), out=out("%FF", results)),
            request(stage=stage(f"{own}%00", "%00")),
            "\udc80\udcff",
        ],
    )
    return random.choice(choices[KINDS.index(kind)])
