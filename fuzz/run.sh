#!/bin/bash
# Fuzzes each target, or those named, for SECONDS. What it learns and finds stays in BUILD_DIR.
#
#   run.sh BUILD_DIR SECONDS [TARGET...]
set -euo pipefail
mkdir -p "$1"
build=$(realpath "$1") seconds=$2
shift 2
cd "$(dirname "$0")"
PATH=$PATH:$build/bin
command -v cargo-fuzz >/dev/null || cargo install --debug --locked --root "$build" cargo-fuzz
# The product's own versions of its dependencies.
[ Cargo.lock -nt ../Cargo.lock ] || cp ../Cargo.lock .
# Our parsers have no unsafe code for a sanitizer to watch, and without one stable Rust will do.
options=(--release --debug-assertions --sanitizer none --target-dir "$build")
cargo fuzz build "${options[@]}"
# The stack that the checks have.
ulimit -s 32768
if [ $# = 0 ]; then mapfile -t targets < <(cargo fuzz list); else targets=("$@"); fi
failed=()
for target in "${targets[@]}"; do
    mkdir -p "$build/corpus/$target"
    # A tar takes 1 KiB for each member.
    if [ "$target" = archive ]; then longest=8192; else longest=2048; fi
    cargo fuzz run "${options[@]}" "$target" "$build/corpus/$target" "seeds/$target" -- \
        -max_total_time="$seconds" -timeout=20 -max_len="$longest" -verbosity=0 -print_funcs=0 \
        -print_final_stats=1 -artifact_prefix="$build/$target-" || failed+=("$target")
done
if [ ${#failed[@]} -gt 0 ]; then
    echo "Failed: ${failed[*]}" >&2
    exit 1
fi
