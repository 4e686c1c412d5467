#!/bin/bash
# Makes a small Debian or Ubuntu root that holds that release's Slurm, for tools/cluster.sh.
# The host gains no package and no service. Needs root; does nothing the second time.
#
#   slurm-root.sh SUITE DIR [PACKAGE...]
set -euo pipefail
suite=$1 root=$2
packages=(slurmctld slurmd slurm-client libslurm-dev munge
    sudo fuse3 iproute2 procps python3 acl attr zstd xz-utils bzip2 zip strace squashfs-tools squashfuse erofs-utils "${@:3}")
if [ "$suite" != bookworm ]; then packages+=(erofsfuse); fi

mkdir -p "$(dirname "$root")"
exec 9>"$root.lock"
flock 9
if [ "$(cat "$root/.packages" 2>/dev/null)" = "${packages[*]}" ]; then exit 0; fi

echo "Fetching Slurm for $suite into $root; this takes a minute or two, once." >&2
# In namespaces of their own, the installers can leave no mount and no process behind.
contained() { unshare --mount --pid --fork --mount-proc "$@" >>"$root.log" 2>&1 </dev/null; }
trap 'tail -n 20 "$root.log" >&2' ERR
set -E
: >"$root.log"
if [ ! -e "$root/.packages" ]; then
    components=main
    if grep -qs ubuntu "$(realpath "/usr/share/debootstrap/scripts/$suite")"; then
        components=main,universe
    fi
    rm -rf --one-file-system "$root"
    contained debootstrap --variant=minbase --components=$components "$suite" "$root"
    printf '#!/bin/sh\nexit 101\n' | install /dev/stdin "$root/usr/sbin/policy-rc.d"
    echo force-unsafe-io >"$root/etc/dpkg/dpkg.cfg.d/throwaway"
    cp /etc/hosts "$root/etc/hosts"
    touch "$root/.packages"
fi
contained chroot "$root" env DEBIAN_FRONTEND=noninteractive INITRD=No LC_ALL=C sh -ec \
    'apt-get update; apt-get install -y --no-install-recommends "$@"; apt-get clean' - "${packages[@]}"
# Lets the plugin be built against this Slurm's headers and the host's C library.
mkdir -p "$root/usr/include/only-slurm"
ln -sfn ../slurm "$root/usr/include/only-slurm/slurm"
echo "${packages[*]}" >"$root/.packages"
