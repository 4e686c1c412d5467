#!/usr/bin/env python3
"""Checks that the workspace's imports point one way. Run it from the top of the checkout.

No sibling modules may use each other in a circle. A module counts with everything below it, and a
re-exported name counts for the module that defines it. A parent and its child may use each other,
and test code may use anything. Method calls and re-exports by `*` are not followed.

The plugin runs inside every Slurm command and daemon, and the helpers run as root, so they may not
link what UNWANTED names. Only the program `objects` may link the clients in CLOUD.
"""

import json
import re
import subprocess
import sys
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

NETWORK = {"hyper", "rustls", "tokio"}
CLOUD = {"object_store", "reqsign-core", "reqwest"}
UNWANTED = {
    "sstage-spank": {"sstage-files", "sstage-check", "brush-parser", *NETWORK},
    "sstage-prolog": NETWORK,
    "sstage-epilog": NETWORK,
}

TOKEN = re.compile(
    r"""
      //[^\n]* | /\*.*?\*/
    | [bc]?r(?P<hashes>\#*)".*?"(?P=hashes) | [bc]?"(?:\\.|[^"\\])*"
    | '(?:\\.[^']*|[^'\\])'
    | (?P<code> \w+ | :: | \S )
    """,
    re.VERBOSE | re.DOTALL,
)
ONLY_IN_TESTS = ["[", "cfg", "(", "test", ")", "]"]

Names = list[str]


@dataclass(eq=False)
class Module:
    # From the crate's root down to its parent.
    ancestors: list["Module"]
    name: str
    file: Path
    children: dict[str, "Module"] = field(default_factory=dict)
    imports: dict[str, Names] = field(default_factory=dict)
    paths: list[Names] = field(default_factory=list)

    def lineage(self) -> list["Module"]:
        return [*self.ancestors, self]

    def walk(self) -> Iterator["Module"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


def tokens_of(file: Path) -> deque[str]:
    """Without comments and literals."""
    return deque(m["code"] for m in TOKEN.finditer(file.read_text()) if m["code"])


def take_item(tokens: deque[str]) -> deque[str]:
    """Takes an item, a field or a block off the front."""
    item: deque[str] = deque()
    depth = 0
    while tokens and (depth or tokens[0] != "}"):
        item.append(token := tokens.popleft())
        depth += (token in "([{") - (token in ")]}")
        if depth == 0 and token in ";}":
            break
    return item


def take_use(tokens: deque[str], path: Names) -> Iterator[tuple[str, Names]]:
    """Takes one tree of a `use` off the front. Gives each name that it binds, with its path."""
    while tokens[0] not in (",", "}", ";", "as"):
        token = tokens.popleft()
        if token == "{":
            while tokens[0] != "}":
                yield from take_use(tokens, path)
                if tokens[0] == ",":
                    tokens.popleft()
            tokens.popleft()
            return
        if token != "::" and not (token == "self" and path):
            path = [*path, token]
    if tokens[0] == "as":
        tokens.popleft()
        yield tokens.popleft(), path
    else:
        yield path[-1], path


def read(module: Module, tokens: deque[str], folder: Path) -> None:
    """Fills in `module`, whose children's files lie in `folder`."""
    while tokens:
        token = tokens.popleft()
        if token == "#" and all(a == b for a, b in zip(tokens, ONLY_IN_TESTS)):
            take_item(tokens)
        elif token == "mod":
            name = tokens.popleft()
            child = module.children[name] = Module(module.lineage(), name, module.file)
            body = take_item(tokens)
            if body[0] == ";":
                flat = folder / f"{name}.rs"
                child.file = flat if flat.exists() else folder / name / "mod.rs"
                body = tokens_of(child.file)
            read(child, body, folder / name)
        elif token == "use" and tokens[0] != "<":
            for name, path in take_use(tokens, []):
                module.imports[name] = path
                module.paths.append(path)
        elif tokens and tokens[0] == "::":
            path = [token]
            while tokens[0] == "::":
                tokens.popleft()
                path.append(tokens.popleft())
            module.paths.append(path)


def homes(module: Module, path: Names) -> list[Module]:
    """The modules that define what `path` names in `module`. Another crate's item stays put."""
    if not path:
        return [module]
    name, *rest = path
    if name == "*":
        named = [*module.children, *module.imports.keys() - {"*"}]
        return [module, *(home for name in named for home in homes(module, [name]))]
    if name in ("crate", "super", "self"):
        return homes(
            module.lineage()[{"crate": 0, "super": -2, "self": -1}[name]], rest
        )
    if name in module.children:
        return homes(module.children[name], rest)
    if module.imports.get(name, [name])[0] != name:
        return homes(module, module.imports[name] + rest)
    return [module]


def circles(root: Module) -> Iterator[str]:
    uses: dict[Module, dict[Module, str]] = defaultdict(dict)
    for module in root.walk():
        for path in module.paths:
            for home in homes(module, path):
                pairs = zip(module.lineage(), home.lineage())
                if siblings := next(((a, b) for a, b in pairs if a is not b), None):
                    user, used = siblings
                    uses[user].setdefault(used, f"{module.file} has {'::'.join(path)}")

    reported: set[frozenset[Module]] = set()
    for start in root.walk():
        # Breadth first, so that the circle is the shortest through `start`.
        routes, seen = deque([[start]]), {start}
        while routes and start not in uses[routes[0][-1]]:
            route = routes.popleft()
            routes.extend(
                [*route, used] for used in uses[route[-1]] if used not in seen
            )
            seen.update(uses[route[-1]])
        if routes and frozenset(circle := routes[0]) not in reported:
            reported.add(frozenset(circle))
            steps = zip(circle, [*circle[1:], start])
            lines = "".join(
                f"\n  {a.name} uses {b.name}: {uses[a][b]}" for a, b in steps
            )
            yield f"modules of {root.name} use each other in a circle:{lines}"


def cargo(*arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments], text=True)


def packages() -> Any:
    return json.loads(cargo("metadata", "--no-deps", "--format-version=1"))["packages"]


def crates() -> Iterator[Module]:
    for package in packages():
        for target in package["targets"]:
            if target["kind"] not in (["test"], ["custom-build"]):
                file = Path(target["src_path"]).relative_to(Path.cwd())
                root = Module([], target["name"], file)
                read(root, tokens_of(file), file.parent)
                yield root


def unwanted_in(package: str) -> Iterator[str]:
    tree = ["tree", "--package", package, "--edges=normal"]
    linked = {line.split()[0] for line in cargo(*tree, "--prefix=none").splitlines()}
    cloud = set() if package == "sstage-objects" else CLOUD
    for name in sorted(linked & (UNWANTED.get(package, set()) | cloud)):
        yield f"{package} links {name}:\n{cargo(*tree, '--invert', name).rstrip()}"


def main() -> None:
    faults = [circle for root in crates() for circle in circles(root)]
    faults += [fault for each in packages() for fault in unwanted_in(each["name"])]
    if faults:
        sys.exit(
            "\n".join(
                [*faults, "hint: move what both sides need into a place below them"]
            )
        )


if __name__ == "__main__":
    main()
