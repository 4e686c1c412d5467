#!/bin/bash
# Installs conda-forge's SeaweedFS, the S3 server of the tests, once. Needs root.
set -euo pipefail
prefix=/var/cache/sstage/seaweedfs

mkdir -p "$(dirname $prefix)"
exec 9>$prefix.lock
flock 9
if [ -x $prefix/bin/weed ]; then exit 0; fi
if ! installer=$(command -v micromamba mamba conda | head -n 1) && [ -z "$installer" ]; then
    echo "The tests of object stores will fail: put micromamba, mamba or conda on PATH, and run $0." >&2
    exit 0
fi
echo "Installing SeaweedFS into $prefix" >&2
umask 022
"$installer" create -y -q -p $prefix -c conda-forge --override-channels seaweedfs </dev/null >&2
