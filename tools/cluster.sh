#!/bin/bash
# A throwaway Slurm cluster: a controller (ctl) and its nodes (n1, n2 and so on). Needs root.
#
#   cluster.sh COMMAND [ARG...]
#
# COMMAND runs as root on the controller. When it returns, the PID namespace ends and takes every
# daemon and mount with it. Writes land in a RAM overlay and the network is private.
# To stop it early send SIGKILL: unshare ignores SIGTERM.
#
#   NODES        how many nodes there are (default 2)
#   NETWORKS     if set, each node has a network namespace, with eth0 on the controller's bridge0
#   SLURM_ROOT   root file system that holds Slurm and munge (default /)
#   PROFILE      the build that `make install PREFIX=/usr` puts in (default debug), or "none"
#   LAB          folder shown read-only at /lab (default: the checkout)
#   SHOWN        more folders, parted by spaces, each shown read-only under its own path
#   TOOLS        folder of programs to copy to /usr/local/bin
#   CONF         extra slurm.conf lines; they replace defaults of the same key
#   PLUGSTACK    extra plugstack.conf lines, after those of /etc/slurm/plugstack.conf.d
#   SETUP        shell text run as root inside, before the daemons start
#   NODE_SETUP   shell text run as root on each node before its slurmd, as to mount a source there
#   SCRATCH      each node's /scratch, as ext4|tmpfs:SIZE:INODES (default ext4:512M:65536)
#   SCRATCH_N1, SCRATCH_N2, ...   the same, for one node
#   DISKS        folder for the ext4 images, which are sparse and unlinked (default: RAM)
#
# Users alice (also in group data), bob and carol (also in curators) have homes in /pfs.
# All hosts share /pfs, /common and /datasets, a read-only view of /pfs/datasets, and the nodes
# see whatever the controller mounts later. Each node has its own processes, /tmp, /dev/shm, /run,
# /scratch and /var/lib/sstage. Logs, and each host's syslog, are in /var/log/slurm.
# `cluster-host` (tools/cluster-host.sh) runs a command on a node or as a user, and kills and boots nodes.
set -euo pipefail
if [ "${CLUSTER_INSIDE:-}" != 1 ]; then
    CLUSTER_INSIDE=1 exec unshare --mount --net --pid --uts --ipc --fork --kill-child \
        --propagation private bash "$0" "$@"
fi
checkout=$(realpath "$(dirname "$0")/..")
# shellcheck source=tools/cluster-site.sh
. "$checkout/tools/cluster-site.sh"
count=${NODES:-2}
mapfile -t nodes < <(seq -f n%g "$count")
if [ -z "${NETWORKS:-}" ]; then controller=127.0.0.1; else controller=10.0.0.1; fi
umask 022

make_dev() {
    mount -t tmpfs -o mode=755 tmpfs dev
    for device in null zero full random urandom tty; do
        touch dev/$device
        mount --bind /dev/$device dev/$device
    done
    mknod -m 666 dev/fuse c 10 229
    mknod -m 600 dev/loop-control c 10 237
    # The kernel makes a loop device when it is asked for, but nothing here makes its name.
    python3 -c 'import os; [os.mknod(f"dev/loop{n}", 0o60600, os.makedev(7, n)) for n in range(512)]'
    mkdir dev/pts dev/shm dev/mqueue
    mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
    ln -s pts/ptmx dev/ptmx
    ln -s /proc/self/fd dev/fd
    ln -s fd/0 dev/stdin
    ln -s fd/1 dev/stdout
    ln -s fd/2 dev/stderr
    ln -s /run/syslog dev/log
}

# What a node needs to get a new, empty disk is left in /etc/cluster: the root may have no mkfs.
make_disk() {
    local node=$1 own=SCRATCH_${1^^} kind size inodes image
    IFS=: read -r kind size inodes <<<"${!own:-${SCRATCH:-ext4:512M:65536}}"
    mkdir -p "disks/$node"
    if [ "$kind" = tmpfs ]; then
        echo "mode=755,size=$size,nr_inodes=$inodes" >"etc/cluster/$node.tmpfs"
        mount -t tmpfs -o "$(<"etc/cluster/$node.tmpfs")" tmpfs "disks/$node"
        return
    fi
    image=$(mktemp -p "${DISKS:-$work}")
    truncate -s "$size" "$image"
    mkfs.ext4 -q -b 4096 -m 0 -N "$inodes" -O ^has_journal -E nodiscard "$image"
    cp --sparse=always "$image" "etc/cluster/$node.ext4"
    # mount makes the loop device clear itself at the last unmount.
    mount -t ext4 -o loop,noinit_itable "$image" "disks/$node"
    rm "$image"
    rmdir "disks/$node/lost+found"
}

address_of() {
    if [ -z "${NETWORKS:-}" ]; then echo 127.0.0.1; else echo "10.0.$((${1#n} / 250 + 1)).$((${1#n} % 250 + 1))"; fi
}

# The bridge leads nowhere else. Each node's port on it is named after the node.
make_networks() {
    ip link add bridge0 up type bridge
    ip addr add "$controller/16" dev bridge0
    for node in "${nodes[@]}"; do
        ip netns add "$node"
        ip link add "$node" master bridge0 up type veth peer name eth0 netns "$node"
        ip -netns "$node" -batch - <<END
addr add $(address_of "$node")/16 dev eth0
link set eth0 up
link set lo up
END
    done
}

describe_cluster() {
    echo "127.0.0.1 localhost"$'\n'"$controller ctl" >/etc/hosts
    for node in "${nodes[@]}"; do echo "$(address_of "$node") $node"; done >>/etc/hosts
    head -c 64 /dev/urandom | install -D -m 600 /dev/stdin /etc/cluster/munge.key
    configure_slurm <<END
SlurmctldHost=ctl($controller)
SlurmdSpoolDir=/run/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectTypeParameters=CR_CPU
NodeName=n[1-$count] NodeHostname=n[1-$count] Port=[7001-$((7000 + count))] CPUs=16 RealMemory=8000
END
    case $(SLURM_CONF=/etc/slurm/slurm.conf sinfo -V) in
    *' 2'[0-3].*) echo CgroupPlugin=cgroup/v1 ;; # "disabled" came in 24.05; nothing here uses it
    *) echo CgroupPlugin=disabled ;;
    esac >/etc/slurm/cgroup.conf
}

# Any folder would do to mount on; /run is one that holds neither the checkout nor the root.
work=/run
mount -t tmpfs tmpfs $work
mkdir $work/{upper,work,root}
mount -t overlay overlay \
    -o "lowerdir=$(realpath "${SLURM_ROOT:-/}"),upperdir=$work/upper,workdir=$work/work" $work/root
lab=$(realpath "${LAB:-$checkout}")
mount -t proc proc /proc
if [ "${PROFILE:-}" != none ]; then
    MAKEFLAGS='' make -s -C "$checkout" install PROFILE="${PROFILE:-debug}" PREFIX=/usr DESTDIR=$work/root
fi
cd $work/root
rm -rf etc/slurm var/log/slurm var/spool/slurmctld
mkdir -p lab old pfs common datasets scratch var/lib/sstage etc/slurm etc/cluster
install -D "$checkout/tools/cluster-host.sh" usr/local/bin/cluster-host
if [ -n "${TOOLS:-}" ]; then cp -r "$TOOLS/." usr/local/bin; fi
mount --bind -o ro "$lab" lab
for folder in ${SHOWN:-}; do mkdir -p ".$folder" && mount --bind -o ro "$folder" ".$folder"; done
mount -t proc proc proc
mount -t sysfs -o ro sysfs sys
make_dev
for shared in tmp dev/shm pfs common; do mount -t tmpfs -o mode=1777 tmpfs $shared; done
mount -t tmpfs -o mode=755 tmpfs run
for node in "${nodes[@]}"; do make_disk "$node"; done
ip link set lo up
# getaddrinfo(AI_ADDRCONFIG) does not count 127.0.0.1 as a configured address.
ip addr add 127.0.0.2/8 dev lo
hostname ctl
pivot_root . old
cd /
export PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C.UTF-8
hash -r
umount -l /old
# Only now, with the host's mounts gone, may anything propagate.
mount --make-rshared /

if [ -n "${NETWORKS:-}" ]; then make_networks; fi
add_users
install -d -o alice -g curators -m 775 /pfs/datasets
mount --bind -o ro /pfs/datasets /datasets
describe_cluster
env -i PATH="$PATH" bash -ec "${SETUP:-:}" >&2

# The daemons get nothing of the caller's: no variable, no terminal, no ignored signal.
daemon=(setsid env -i --default-signal PATH="$PATH")
"${daemon[@]}" cluster-host start-services </dev/null &>/var/log/slurm/ctl.boot
"${daemon[@]}" slurmctld </dev/null &>>/var/log/slurm/ctl.boot
# Slurm's programs sleep for a second when the controller does not listen yet (on port 0x1AA1).
wait_until grep -q ':1AA1 0*:0000 0A' /proc/net/tcp
echo "${NODE_SETUP:-}" >/etc/cluster/node-setup
cluster-host power-on "${nodes[@]}"
wait_until nodes_are_idle "$count"
umount /disks/*

unset CLUSTER_INSIDE NODES NETWORKS SLURM_ROOT PROFILE LAB SHOWN TOOLS CONF PLUGSTACK SETUP NODE_SETUP DISKS "${!SCRATCH@}"
# Not exec: this shell is PID 1, and reaps the orphans.
"$@" && exit 0 || exit $?
