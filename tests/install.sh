#!/bin/bash
# `make test-install`: each way of installing gives an sstage that works away from the checkout.
# It takes the last commit, and a debug build in TARGET_DIR whose libraries it reuses. Needs root.
#
#   install.sh TARGET_DIR
set -euo pipefail
if [ -z "${OWN_MOUNTS:-}" ]; then OWN_MOUNTS=1 exec unshare --mount "$0" "$@"; fi
target=$1
checkout=$(realpath "$(dirname "$0")/..")
work=$(mktemp -d -p /var/tmp)
trap 'rm -rf "$work"' EXIT
chmod 755 "$work"
cd "$work"
unset MAKEFLAGS PROFILE
# The checkout need not be root's.
printf '[safe]\n\tdirectory = *\n' >gitconfig
export GIT_CONFIG_GLOBAL=$work/gitconfig

# Runs the demo on a cluster where only $1, which finds its files in /usr/local/bin, installs sstage.
demo_after() {
    cp "$checkout"/examples/demo/* files
    PROFILE=none LAB=/usr/share/datasets/fashion-mnist TOOLS=$work/files SETUP=$1 \
        "$checkout/tools/cluster.sh" bash -ec \
        "run.sh inside-demo fashion-mnist; cluster-host run n1 root $2/bin/sstage doctor; $3" | tee output
    [ "$(grep -c ': trained from /scratch/1/fashion-mnist, accuracy' output)" = 2 ]
    rm files/*
}
mkdir files

echo '== the deb'
"$checkout/packaging/build.sh" deb "$target/debug" files
lintian --allow-root --fail-on error,warning files/*.deb
demo_after '
    find /etc | sort >/run/before
    dpkg -i /usr/local/bin/sstage_*.deb
    find /etc | sort | diff /run/before - # installing enables nothing
    ln -s /usr/share/sstage/plugstack.conf /etc/slurm/plugstack.conf.d/00-sstage.conf
' /usr 'dpkg -P sstage; test ! -e /usr/lib/sstage'

echo '== the rpm'
"$checkout/packaging/build.sh" rpm "$target/debug" .
rpm -qp --requires ./*.rpm | grep '^slurm < [0-9]'
rpm -qlp ./*.rpm | grep -x /usr/lib/sstage/spank_sstage.so
rpm -qlp ./*.rpm | grep -x /usr/share/doc/sstage/libraries.txt.gz
[ -z "$(rpm -qp --scripts ./*.rpm)" ]

echo '== git clone and make install'
git clone -q "file://$checkout" clone
mkdir -p target/debug
cp -a "$target"/debug/{.fingerprint,build,deps} target/debug
export CARGO_TARGET_DIR=$work/target
prefix=/opt/site/sstage-1
make -s -C clone install PROFILE=debug PREFIX=$prefix DESTDIR="$work/tree"
tar -C tree -cf files/sstage.tar opt
make -s -C clone uninstall PREFIX=$prefix DESTDIR="$work/tree"
[ -z "$(find tree ! -type d)" ]
rm -rf clone
demo_after "
    tar -C / -xf /usr/local/bin/sstage.tar
    ln -s $prefix/share/sstage/plugstack.conf /etc/slurm/plugstack.conf.d/00-sstage.conf
" $prefix 'test ! -e /usr/bin/sstage'

echo '== cargo install, with no Slurm headers'
unset SLURM_INCLUDE
for headers in /usr/include/slurm /usr/local/include/slurm; do
    if [ -d $headers ]; then mount -t tmpfs tmpfs $headers; fi
done
cargo install --locked --debug --root cargo --git "file://$checkout" sstage
cargo/bin/sstage copy "$checkout/examples" copied
diff -r "$checkout/examples" copied
echo 'All four ways work.'
