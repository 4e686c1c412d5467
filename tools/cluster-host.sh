#!/bin/bash
# Installed as `cluster-host` inside the throwaway cluster (cluster.sh) and the emulated machine
# (vm.sh). For root on the controller:
#
#   cluster-host run HOST USER COMMAND [ARG...]   on ctl or a node, as from a fresh login
#   cluster-host stop-slurmd NODE
#   cluster-host start-slurmd NODE
#   cluster-host kill-node NODE    ends its processes at once, loses its disks, and marks it down
#   cluster-host boot-node NODE    brings a killed node back, empty and in service
set -euo pipefail

run() {
    local host=$1 user=$2 enter=() home
    shift 2
    # In the emulated machine, n1 is the controller's own host.
    if [ "$host" != ctl ] && [ "$host" != "$HOSTNAME" ]; then
        local ns
        ns=/proc/$(<"/etc/cluster/$host.pid")/ns
        enter=(nsenter --mount="$ns/mnt" --uts="$ns/uts" --net="$ns/net" --pid="$ns/pid_for_children")
    fi
    home=/pfs/$user
    # Root has no home there, and must be able to mend a /pfs that hangs.
    if [ "$user" = root ] || [ ! -d "$home" ]; then home=/; fi
    exec "${enter[@]}" setpriv --reuid "$user" --regid "$(id -g "$user")" --init-groups \
        env -i --default-signal -C "$home" PATH="$PATH" HOME="$home" USER="$user" LOGNAME="$user" \
        SHELL=/bin/bash LANG=C.UTF-8 TERM="${TERM:-dumb}" "$@"
}

start_services() {
    # A syslog daemon in the one language that every Debian root has.
    perl -MSocket -e '
        socket(my $log, AF_UNIX, SOCK_DGRAM, 0) or die $!;
        bind($log, pack_sockaddr_un("/run/syslog")) or die $!;
        chmod 0666, "/run/syslog";
        exit if fork;
        $0 = "syslog";
        $| = 1;
        while (defined recv($log, my $line, 1 << 18, 0)) { chomp $line; print "$line\n" }
    ' >>"/var/log/slurm/$(hostname).syslog"
    # Where the end-to-end tests note their scripts' process ids.
    mkdir -m 1777 /run/scripts
    # One munged a host: a shared one reports a replay when two nodes decode one credential.
    mkdir /run/munge
    munged --force --key-file=/etc/cluster/munge.key \
        --log-file=/run/munge/log --seed-file=/run/munge/seed
}

# PID 1 of a node.
boot() {
    trap 'echo boot failed' EXIT
    hostname "$1"
    mount -t proc proc /proc
    mount --bind "/disks/$1" /scratch
    mount --make-private /scratch
    for own in /tmp /dev/shm; do mount -t tmpfs -o mode=1777 tmpfs $own; done
    for own in /run /var/lib/sstage; do mount -t tmpfs -o mode=755 tmpfs $own; done
    # As under systemd. The mounts stay slaves of the controller's too.
    mount --make-rshared /
    start_services
    bash -e /etc/cluster/node-setup
    mkdir /run/slurmd
    slurmd -N "$1"
    while :; do sleep infinity || :; done
}

# Each node's disk must be at /disks/NODE. It gets no variable, terminal or ignored signal of ours.
power_on() {
    local node network
    for node in "$@"; do
        network=()
        if [ -e "/run/netns/$node" ]; then network=(nsenter --net="/run/netns/$node"); fi
        setsid env -i --default-signal PATH="$PATH" "${network[@]}" \
            unshare --mount --uts --pid --fork --propagation slave \
            cluster-host boot "$node" </dev/null &>"/var/log/slurm/$node.boot" &
        echo $! >"/etc/cluster/$node.pid"
    done
}

# The kernel kills all of a PID namespace with its PID 1, and the node's mounts go with them.
kill_node() {
    local parent init running
    parent=$(<"/etc/cluster/$1.pid")
    init=$(pgrep -P "$parent")
    # A dead node closes no connection. So it is frozen until Slurm knows, or srun could fail the
    # job first. The children of nsenter are spared, as it would stop with them.
    mapfile -t running < <(pgrep -P "$(pgrep -d, --ns "$init" --nslist pid)")
    kill -STOP "${running[@]}" 2>/dev/null || :
    scontrol update NodeName="$1" State=DOWN Reason=killed
    kill -KILL "$init"
    while [ -e "/proc/$parent/ns/mnt" ]; do sleep 0.02; done
    rm "/etc/cluster/$1.pid"
}

boot_node() {
    local node=$1 image
    if [ -e "/etc/cluster/$node.pid" ]; then echo "$node is running" >&2 && exit 1; fi
    if [ -e "/etc/cluster/$node.tmpfs" ]; then
        mount -t tmpfs -o "$(<"/etc/cluster/$node.tmpfs")" tmpfs "/disks/$node"
    else
        image=$(mktemp -p /run)
        cp --sparse=always "/etc/cluster/$node.ext4" "$image"
        mount -t ext4 -o loop,noinit_itable "$image" "/disks/$node"
        rm "$image"
        rmdir "/disks/$node/lost+found"
    fi
    power_on "$node"
    wait_for_slurmd "$node"
    umount "/disks/$node"
    scontrol update NodeName="$node" State=RESUME
    # A star marks a node that has not answered the controller yet.
    until [[ $(sinfo -h -N -n "$node" -o %t) =~ ^(idle|mix|alloc|comp|plnd)-?$ ]]; do sleep 0.05; done
}

wait_for_slurmd() {
    local listening
    listening=$(printf ':%X 0*:0000 0A' $((7000 + ${1#n})))
    until grep -q "$listening" "/proc/$(<"/etc/cluster/$1.pid")/net/tcp"; do
        if grep -qs '^boot failed' "/var/log/slurm/$1.boot"; then cat "/var/log/slurm/$1.boot" >&2 && exit 1; fi
        sleep 0.05
    done
}

case ${1:-} in
run) run "${@:2}" ;;
power-on) power_on "${@:2}" ;;
boot) boot "$2" ;;
kill-node) kill_node "$2" ;;
boot-node) boot_node "$2" ;;
start-services) start_services ;;
start-slurmd)
    (run "$2" root slurmd -N "$2")
    wait_for_slurmd "$2"
    ;;
stop-slurmd)
    # shellcheck disable=SC2016 # expands on the node
    run "$2" root bash -ec 'pid=$(</run/slurmd.pid); kill $pid; while [ -e /proc/$pid ]; do sleep 0.05; done'
    ;;
*)
    sed -n 's/^#   /usage: /p' "$0" >&2
    exit 2
    ;;
esac
