#!/bin/bash
# Installs a package of conda-forge into /var/cache/sstage/PACKAGE, once. Needs root.
#
#   conda.sh PACKAGE PROGRAM
set -euo pipefail
prefix=/var/cache/sstage/$1

mkdir -p "$(dirname "$prefix")"
exec 9>"$prefix.lock"
flock 9
if [ -x "$prefix/bin/$2" ]; then exit 0; fi
if ! installer=$(command -v micromamba mamba conda | head -n 1) && [ -z "$installer" ]; then
    echo "The tests that need $1 will fail: put micromamba, mamba or conda on PATH." >&2
    exit 0
fi
echo "Installing $1 into $prefix" >&2
umask 022
"$installer" create -y -q -p "$prefix" -c conda-forge --override-channels "$1" </dev/null >&2
