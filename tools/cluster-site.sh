# shellcheck shell=bash
# What the throwaway cluster (cluster.sh) and the emulated machine (vm-host.sh) have in common.

add_users() {
    sed -i -E '/^(alice|bob|carol|data|curators):|^[^:]*:[^:]*:2(00[123]|10[01]):/d' \
        /etc/passwd /etc/group
    local id=2001 user
    for user in alice bob carol; do
        echo "$user:x:$id:$id::/pfs/$user:/bin/bash" >>/etc/passwd
        echo "$user:*:20000::::::" >>/etc/shadow
        echo "$user:x:$id:" >>/etc/group
        install -d -o $id -g $id /pfs/$user
        id=$((id + 1))
    done
    printf 'data:x:2100:alice\ncurators:x:2101:carol\n' >>/etc/group
}

# Prints the lines of $1, then those of standard input whose key is not among them.
with_defaults() {
    printf '%s\n' "$1"
    while IFS= read -r line; do
        [[ $'\n'$1 == *$'\n'"${line%%=*}="* ]] || echo "$line"
    done
}

# Standard input holds the lines of slurm.conf that say where the hosts are and how jobs are tracked.
configure_slurm() {
    install -d -o slurm /var/spool/slurmctld /var/log/slurm
    with_defaults "$(with_defaults "${CONF:-}")" >/etc/slurm/slurm.conf <<'END'
ClusterName=lab
SlurmUser=slurm
StateSaveLocation=/var/spool/slurmctld
SlurmctldPidFile=/var/spool/slurmctld/pid
SlurmctldLogFile=/var/log/slurm/ctl.log
SlurmdPidFile=/run/slurmd.pid
SlurmdLogFile=/var/log/slurm/%n.log
SlurmdParameters=config_overrides
PlugStackConfig=/etc/slurm/plugstack.conf
MpiDefault=none
MailProg=/bin/true
MessageTimeout=30
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
PartitionName=main Nodes=ALL Default=YES
END
    mkdir -p /etc/slurm/plugstack.conf.d
    printf 'include /etc/slurm/plugstack.conf.d/*.conf\n%s\n' "${PLUGSTACK:-}" >/etc/slurm/plugstack.conf
    if [ "${PROFILE:-}" != none ]; then
        ln -s /usr/share/sstage/plugstack.conf /etc/slurm/plugstack.conf.d/00-sstage.conf
    fi
}

nodes_are_idle() {
    [ "$(timeout 5 sinfo -h -t idle -o %D%t 2>/dev/null)" = "$1idle" ]
}

wait_until() {
    local deadline=$((SECONDS + 120))
    until "$@"; do
        if [ $SECONDS -ge $deadline ] || grep -qs '^boot failed' /var/log/slurm/*.boot; then
            echo "The cluster did not start." >&2
            tail -n 20 /var/log/slurm/* >&2
            exit 1
        fi
        sleep 0.05
    done
}
