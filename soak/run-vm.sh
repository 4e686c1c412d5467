#!/bin/bash
# Runs the campaign in the emulated machine, on two nodes with systemd, cgroups and NFS.
#
#   run-vm.sh TARGET_DIR JOBS SEED
set -euo pipefail
target=$(realpath "$1")
cd "$(dirname "$0")/.."
export CONF='EpilogSlurmctld=/usr/libexec/sstage/epilog-slurmctld
MaxArraySize=100000
MinJobAge=900
DefMemPerCPU=100
NodeName=n[1-2] NodeHostname=n[1-2] Port=[6818-6819] CPUs=8 RealMemory=1200'
# The machine sees none of the host's files, so the campaign travels in its set-up.
SETUP="
base64 -d <<<$(tar -cz soak/*.{py,sh} -C "$target/tools" spank_forger.so | base64 -w 0) | tar -xzmC /opt
install /opt/spank_forger.so /usr/local/bin
/opt/soak/set-up.sh /opt"
export SETUP
# The campaign itself sees the export directly, since root is squashed on NFS.
# shellcheck disable=SC2016 # expands in the machine
inside='
mkdir -p /etc/cluster /datasets /export/datasets /export/results
echo 1 >/etc/cluster/n1.pid
install -d -m 1777 /common
mount --bind -o ro /export/datasets /datasets
journalctl --follow --identifier=sstage >/var/log/slurm/all.syslog &
exec unshare --mount --propagation unchanged sh -ec "
    mount --make-private /pfs; mount --bind /export /pfs; cd /opt
    exec python3 -B -u -m soak --jobs $1 --seed $2 --logs-fd 3 3>/dev/null"'
state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
# The machine has no exit status to give, so its last line tells.
tools/vm.sh "$target/vm/image" "$state" bash -ec "$inside" - "$2" "$3" | tee "$state/report" || :
grep -q '^All counts are 0' "$state/report"
