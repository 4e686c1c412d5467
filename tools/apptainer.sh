#!/bin/bash
# Installs conda-forge's Apptainer for the end-to-end tests, once. Needs root.
set -euo pipefail
prefix=/var/cache/sstage/apptainer

mkdir -p "$(dirname $prefix)"
exec 9>$prefix.lock
flock 9
if [ -x $prefix/bin/apptainer ]; then exit 0; fi
if ! installer=$(command -v micromamba mamba conda | head -n 1) && [ -z "$installer" ]; then
    echo "The Apptainer tests will fail: put micromamba, mamba or conda on PATH, and run $0." >&2
    exit 0
fi
echo "Installing Apptainer into $prefix" >&2
umask 022
"$installer" create -y -q -p $prefix -c conda-forge --override-channels apptainer </dev/null >&2
