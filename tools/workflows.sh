#!/bin/bash
# Fetches the workflow tools that the recipes' tests run, for the Slurm and the Python of a throwaway
# cluster. Neither its root nor the host gains a package. Needs root.
#
#   workflows.sh OUT      OUT/python gets what comes from PyPI, and OUT/debian the unpacked packages
set -euo pipefail
if [ -z "${OWN_MOUNTS:-}" ]; then OWN_MOUNTS=1 exec unshare --mount --pid --fork "$0" "$@"; fi
out=$1 root=$(realpath "${SLURM_ROOT:-/}") pins=$(dirname "$0")/workflows.txt
python=$(readlink "$root/usr/bin/python3")
wanted=$(echo "$root $python" && cat "$0" "$pins")
if [ "$(cat "$out/installed" 2>/dev/null)" = "$wanted" ]; then exit; fi
umask 022
rm -rf "$out"
mkdir -p "$out"/{debian,work}
work=$out/work
mount -t tmpfs tmpfs "$work"

# For another Python than its own, pip takes only wheels, and PyPI has none of this one.
pip=(python3 -m pip -q --disable-pip-version-check)
"${pip[@]}" wheel --no-deps --wheel-dir "$work" --constraint "$pins" connection_pool
"${pip[@]}" install --root-user-action=ignore --no-deps --target "$out/python" --find-links "$work" \
    --python-version "${python#python}" --only-binary=:all: --requirement "$pins"

# The root's own apt knows what the root lacks. It works in an overlay, since clusters may be using the root.
mkdir "$work"/{upper,overlay,root}
mount -t overlay overlay -o "lowerdir=$root,upperdir=$work/upper,workdir=$work/overlay" "$work/root"
mount --bind /dev "$work/root/dev"
# shellcheck disable=SC2016 # expands in the root
chroot "$work/root" env LC_ALL=C PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin sh -ec '
    apt-get -qq update; apt-get clean
    for program in slurmrestd curl; do
        command -v $program || apt-get -qq install --download-only --no-install-recommends $program
    done' </dev/null >/dev/null
find "$work/root/var/cache/apt/archives" -name '*.deb' -print0 | xargs -0 -I{} dpkg-deb -x {} "$out/debian"
echo "$wanted" >"$out/installed"
