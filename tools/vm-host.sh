#!/bin/bash
# Installed as `vm-host` inside the emulated machine (vm.sh). For root:
#
#   vm-host serve      prepare what every test needs, then run sshd on standard input
#   vm-host start      install the package from standard input, set the site up, and wait for Slurm
#   vm-host start-n2   start a second node, which CONF must name
#
# The machine is the controller, the node n1 and the NFS server. It exports /export, which has user
# quotas, with root_squash, and mounts that at /pfs.
set -euo pipefail
# shellcheck source=tools/cluster-site.sh
. /usr/local/lib/cluster-site.sh

prepare() {
    mkdir -p /scratch /export /pfs /etc/nfs.conf.d
    mkfs.xfs -q /dev/vdb
    mkfs.ext4 -q -O quota /dev/vdc
    printf '/dev/vdb /scratch xfs prjquota\n/dev/vdc /export ext4 usrquota\n' >/etc/fstab
    mount -a
    chmod 1777 /export
    mount --bind /export /pfs
    add_users
    umount /pfs
    echo '/export 127.0.0.1(rw,root_squash,no_subtree_check,sec=sys:krb5)' >/etc/exports
    # A server that has just started opens no file until its grace is over.
    printf '[nfsd]\ngrace-time=10\nlease-time=10\n' >/etc/nfs.conf.d/grace.conf
    # getaddrinfo(AI_ADDRCONFIG) does not count 127.0.0.1 as a configured address.
    printf '[Service]\nExecStartPre=+ip addr replace 127.0.0.2/8 dev lo\n' |
        install -D -m 644 /dev/stdin /etc/systemd/system/munge.service.d/address.conf
    systemctl -q enable remote-fs.target nfs-server munge
    systemctl start nfs-server rpc-statd munge dbus
    modprobe -a nfsv3 nfsv4
    touch /etc/prepared
}

set_up() {
    cat >/tmp/sstage.deb
    dpkg -i /tmp/sstage.deb >/dev/null
    echo "n1:/export /pfs nfs ${NFS:-vers=3},x-systemd.requires=nfs-server.service" >>/etc/fstab
    mount /pfs 2> >(grep -v -e systemd -e daemon-reload >&2)
    configure_slurm <<'END'
SlurmctldHost=n1(127.0.0.1)
SlurmdPidFile=/run/slurmd-%n.pid
SlurmdSpoolDir=/var/spool/slurmd-%n
ProctrackType=proctrack/cgroup
TaskPlugin=task/cgroup
PrologFlags=Contain
SelectTypeParameters=CR_CPU_Memory
DefMemPerCPU=200
ReturnToService=2
MessageTimeout=60
NodeName=n1 CPUs=4 RealMemory=1200 TmpDisk=1000
END
    printf 'CgroupPlugin=cgroup/v2\nConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n' >/etc/slurm/cgroup.conf
    bash -ec "$SETUP"
    systemctl -q --no-reload enable slurmctld slurmd
    systemctl start slurmctld slurmd
}

# It has a scratch of its own, and its own view of the NFS server.
boot_n2() {
    hostname n2
    umount -l /pfs /scratch
    mount -o "$(findmnt -sno OPTIONS /pfs),nosharecache" n1:/export /pfs
    mount -t tmpfs -o mode=755 tmpfs /scratch
    mount -t tmpfs -o mode=755 tmpfs /run/munge
    munged --force --key-file=/etc/munge/munge.key --log-file=/run/munge/log --seed-file=/run/munge/seed
    exec slurmd -D -N n2
}

case ${1:-} in
serve)
    if [ ! -e /etc/prepared ]; then prepare >&2 </dev/null; fi
    # The machine is saved here. sshd must not greet a client before it has been resumed.
    echo prepared
    until read -r -t 0; do sleep 0.2; done
    exec /usr/sbin/sshd -i -f /dev/null -o MaxSessions=200 -o LoginGraceTime=0 -o LogLevel=ERROR
    ;;
start)
    mkdir -m 1777 /run/scripts
    if [ ! -e /etc/slurm/slurm.conf ]; then set_up; fi
    wait_until sh -c 'sinfo -h -n n1 -o %t 2>/dev/null | grep -q -x -E "idle|alloc|mix|comp"'
    ;;
start-n2)
    systemd-run -q --unit=slurmd-n2 -p Delegate=yes unshare --mount --uts vm-host boot-n2
    mkdir -p /etc/cluster
    systemctl show --value -p MainPID slurmd-n2 >/etc/cluster/n2.pid
    wait_until nodes_are_idle 2
    ;;
boot-n2) boot_n2 ;;
*)
    sed -n 's/^#   /usage: /p' "$0" >&2
    exit 2
    ;;
esac
