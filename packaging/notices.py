#!/usr/bin/env python3
"""Prints the licences of the libraries in sstage's programs, which ask to go with every copy."""

import json
import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path

NOTICE = re.compile("(un)?licen[cs]e|copying|copyright|notice", re.IGNORECASE)


def cargo(*arguments: str) -> str:
    command = [os.environ.get("CARGO", "cargo"), *arguments, "--locked"]
    return subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True)


tree = cargo("tree", "--edges=normal,no-proc-macro", "--prefix=none")
linked = {tuple(line.split()[:2]) for line in tree.splitlines()}
host = f"--filter-platform={os.uname().machine}-unknown-linux-gnu"
packages = json.loads(cargo("metadata", "--format-version=1", host))["packages"]
# Many libraries share a text, which is printed once.
users: dict[str, list[str]] = defaultdict(list)
for package in packages:
    name, version = package["name"], package["version"]
    if package["source"] and (name, f"v{version}") in linked:
        print(f"{name} {version}: {package['license']}, {package['repository']}")
        # A library may bring the sources of another, with their own licence.
        for path in sorted(Path(package["manifest_path"]).parent.rglob("*")):
            if NOTICE.match(path.name) and path.is_file() and path.suffix != ".rs":
                users[path.read_text("utf-8", "replace").strip()].append(name)
for text, names in users.items():
    print(f"\n{'=' * 78}\nFrom {', '.join(sorted(set(names)))}:\n\n{text}")
