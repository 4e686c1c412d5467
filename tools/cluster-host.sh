#!/bin/bash
# Installed as `cluster-host` inside the throwaway cluster (cluster.sh) and the emulated machine
# (vm.sh). For root on the controller:
#
#   cluster-host run HOST USER COMMAND [ARG...]   on ctl or a node, as from a fresh login
#   cluster-host stop-slurmd NODE
#   cluster-host start-slurmd NODE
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
    bash -ec "$2"
    mkdir /run/slurmd
    slurmd -N "$1"
    while :; do sleep infinity || :; done
}

case ${1:-} in
run) run "${@:2}" ;;
boot) boot "$2" "$3" ;;
start-services) start_services ;;
start-slurmd)
    (run "$2" root slurmd -N "$2")
    listening=$(printf ':%X 0*:0000 0A' $((7000 + ${2#n})))
    until grep -q "$listening" "/proc/$(<"/etc/cluster/$2.pid")/net/tcp"; do sleep 0.05; done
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
