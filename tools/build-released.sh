#!/bin/bash
# Builds the last release from git's history, for the upgrade test. Its installed files land in
# TARGET_DIR/released/root. It starts from the dependencies that TARGET_DIR has compiled.
#
#   build-released.sh TARGET_DIR
set -euo pipefail
commit=ebe5d9f403c10b38a13cfd1183e66158676909b6
target=$1 released=$1/released
cd "$(dirname "$0")/.."

if ! git cat-file -e "$commit^{commit}"; then
    echo "The upgrade test builds the last release, commit $commit, and this checkout lacks it." >&2
    echo "hint: use a git clone with its whole history; \`git fetch --unshallow\` completes a shallow one" >&2
    exit 1
fi

if [ "$(cat "$released/commit" 2>/dev/null)" != $commit ]; then
    rm -rf "$released"
    mkdir -p "$released"/{source,debug/deps}
    git archive $commit | tar -x -C "$released/source"
    # Copies, in a target directory of their own: the release's crates have the names of today's.
    cp -a "$target"/debug/{.fingerprint,build} "$released/debug"
    find "$target/debug/deps" -name '*.*' ! -name '*sstage*' -exec cp -a -t "$released/debug/deps" {} +
    rm -rf "$released"/debug/.fingerprint/*sstage*
    echo $commit >"$released/commit"
fi

export CARGO_TARGET_DIR=$released MAKEFLAGS=''
make -s -C "$released/source" all PROFILE=debug
make -s -C "$released/source" install PROFILE=debug PREFIX=/usr DESTDIR="$released/root"
