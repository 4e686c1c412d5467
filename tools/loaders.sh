#!/bin/bash
# Installs the data loaders that the tests use, for the Python of a throwaway cluster.
#
#   loaders.sh OUT
set -euo pipefail
python=$(readlink "${SLURM_ROOT:-}/usr/bin/python3")
packages=(grain==0.2.19 webdataset==1.0.2)
if [ "$(cat "$1/installed" 2>/dev/null)" = "$python ${packages[*]}" ]; then exit; fi
rm -rf "$1"
python3 -m pip install -q --disable-pip-version-check --root-user-action=ignore --target "$1" \
    --python-version "${python#python}" --only-binary=:all: "${packages[@]}"
echo "$python ${packages[*]}" >"$1/installed"
