#!/bin/bash
# A one-node Slurm site in an emulated machine, with systemd, cgroups, NFS and an XFS scratch. QEMU
# runs it in software, with no network card, so it needs no privilege and touches nothing outside.
#
#   vm.sh IMAGE STATE COMMAND [ARG...]
#   vm.sh IMAGE                          boot a new IMAGE, and save its memory there
#
# IMAGE is the folder that vm-image.sh made. STATE is an empty folder for this machine's own disks.
# COMMAND runs as root in the machine, and meanwhile `ssh -S STATE/ssh vm` runs others. When it returns,
# the power is cut. Given the same STATE again, the machine boots from its disks as that cut left them.
#
# These count only with an empty STATE. CONF, PLUGSTACK and SETUP are as for cluster.sh.
#
#   PACKAGE   sstage's deb (default: the one in IMAGE/../package)
#   NFS       the options with which /pfs is mounted (default vers=3)
#
# The users are those of cluster.sh. tools/vm-host.sh says what else the machine holds.
set -euo pipefail
image=$(realpath "$1")
disks=(root scratch export)
machine=(qemu-system-x86_64 -nodefaults -no-reboot -display none -nic none -serial file:console
    -machine q35 -accel tcg -cpu qemu64 -m 1536 -kernel "$image/kernel" -initrd "$image/initrd"
    -append 'root=/dev/vda rw console=ttyS0 quiet mitigations=off norandmaps panic=-1'
    -device virtio-serial -chardev 'stdio,id=ssh,signal=off' -device 'virtserialport,chardev=ssh')
for disk in "${disks[@]}"; do machine+=(-drive "file=$disk,format=qcow2,if=virtio,cache=unsafe"); done

# Booting takes minutes under emulation, so it is done once, and each machine resumes from there.
if [ $# = 1 ]; then
    cd "$image"
    mkfifo monitor.{in,out} silence
    timeout --foreground 900 "${machine[@]}" -monitor pipe:monitor <>silence | {
        read -r _ && printf 'migrate_set_parameter max-bandwidth 10G\nmigrate "exec:cat >saving"\nquit\n' >monitor.in
    } || { cat console >&2 && exit 1; }
    rm monitor.{in,out} silence
    exec mv saving memory
fi

package=/dev/null
if [ ! -e "$2/root" ]; then
    package=$(realpath "${PACKAGE:-$(echo "$image"/../package/*.deb)}")
    for disk in "${disks[@]}"; do qemu-img create -q -f qcow2 -F qcow2 -b "$image/$disk" "$2/$disk"; done
    machine+=(-incoming "exec:cat ${image@Q}/memory")
fi
cd "$2"
settings=("CONF=${CONF:-}" "PLUGSTACK=${PLUGSTACK:-}" "SETUP=${SETUP:-}" "NFS=${NFS:-}")
start="head -c $(wc -c <"$package") | env ${settings[*]@Q} vm-host start >&2"
# QEMU is ssh's child, and ends with it. A command's end can go unnoticed on an idle serial port, so
# keep-alives keep the port busy.
exec ssh -F none -M -S ssh -i "$image/key" -o BatchMode=yes -o LogLevel=ERROR -o ConnectTimeout=900 \
    -o ServerAliveInterval=2 -o ServerAliveCountMax=450 \
    -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null -o KexAlgorithms=curve25519-sha256 \
    -o "ProxyCommand=setpriv --pdeathsig KILL ${machine[*]@Q}" root@vm \
    "$start && $(printf '%q ' "${@:3}"); echo o >/proc/sysrq-trigger; sleep 60" < <(exec cat "$package" -)
