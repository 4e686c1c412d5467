#!/bin/bash
# Makes the image of the emulated machine (vm.sh): Debian 13 with systemd, Slurm and an NFS server,
# booted and saved. Needs root.
#
#   vm-image.sh TOOLS OUT     TOOLS is the folder that holds slowfs
#
#   VM_ROOT   where the system is kept between runs (default /var/cache/sstage/vm)
set -euo pipefail
if [ "${IMAGE_INSIDE:-}" != 1 ]; then
    IMAGE_INSIDE=1 exec unshare --mount --pid --fork --mount-proc bash "$0" "$@"
fi
here=$(realpath "$(dirname "$0")") tools=$(realpath "$1") out=$(realpath -m "$2")
system=${VM_ROOT:-/var/cache/sstage/vm}
PATH=$PATH:/usr/sbin:/sbin
umask 022

"$here/slurm-root.sh" trixie "$system" linux-image-cloud-amd64 systemd-sysv dbus udev kmod \
    openssh-server nfs-kernel-server e2fsprogs xfsprogs quota krb5-kdc krb5-admin-server python3-mpi4py

rm -rf "$out"
mkdir -p "$out"
mount -t tmpfs tmpfs /run
mkdir /run/{upper,work,root}
mount -t overlay overlay -o "lowerdir=$system,upperdir=/run/upper,workdir=/run/work" /run/root
cd /run/root
mount -t proc proc proc
install -D -t usr/local/bin "$tools/slowfs"
install -D "$here/cluster-host.sh" usr/local/bin/cluster-host
install -D "$here/vm-host.sh" usr/local/bin/vm-host
install -D -m 644 -t usr/local/lib "$here/cluster-site.sh"

echo n1 >etc/hostname
echo '127.0.0.1 localhost n1 n2 ctl' >etc/hosts
: >etc/resolv.conf
rm -rf etc/slurm/* tmp/* usr/sbin/policy-rc.d var/lib/apt/lists
# Nothing starts unless vm-host asks for it, since emulation makes every service dear.
rm -rf etc/systemd/system/*.wants
find usr/lib/systemd/system-generators ! -type d ! -name systemd-fstab-generator ! -name "*nfs*" ! -name "rpc*" -delete
chroot . systemctl -q mask getty.target systemd-{binfmt,logind,hwdb-update,journal-catalog-update,update-done}.service \
    ldconfig.service sys-kernel-{debug,tracing,config}.mount dev-hugepages.mount

# The only way in is sshd on a serial port.
ssh-keygen -q -t ed25519 -N '' -f "$out/key"
install -D -m 600 "$out/key.pub" root/.ssh/authorized_keys
cat >etc/systemd/system/serial-sshd.service <<'END'
[Service]
ExecStart=/usr/local/bin/vm-host serve
RuntimeDirectory=sshd
StandardInput=file:/dev/vport0p1
StandardOutput=file:/dev/vport0p1
StandardError=journal

[Install]
WantedBy=multi-user.target
END
chroot . systemctl -q enable serial-sshd.service

echo virtio_blk >etc/initramfs-tools/modules
printf 'MODULES=list\nCOMPRESS=zstd\nRESUME=none\nFSTYPE=ext4\n' >etc/initramfs-tools/conf.d/small
chroot . mkinitramfs -o /initrd "$(ls usr/lib/modules)"
umount proc
mv initrd "$out"
cp boot/vmlinuz-* "$out/kernel"

mkfs.ext4 -q -d . "$out/system" 4G >/dev/null
qemu-img create -q -f qcow2 -F raw -b system "$out/root"
for disk in scratch export; do qemu-img create -q -f qcow2 "$out/$disk" 1G; done
"$here/vm.sh" "$out"
