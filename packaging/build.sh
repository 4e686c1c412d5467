#!/bin/bash
# Packs a finished build. The package needs the Slurm release whose headers built the plugin.
#
#   build.sh deb|rpm BUILD_DIR OUT_DIR
set -euo pipefail
umask 022
format=$1 built=$(realpath "$2") out=$(realpath -m "$3")
cd "$(dirname "$0")"
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tree=$work/debian/sstage
mkdir -p "$out"

version=$("$built/sstage" --version | cut -d' ' -f2)
number=$(echo SLURM_VERSION_NUMBER |
    cpp -P ${SLURM_INCLUDE:+-isystem "$SLURM_INCLUDE"} -include slurm/slurm_version.h | tail -n 1)
printf -v release %d.%02d $((number >> 16)) $((number >> 8 & 255))
printf -v beyond %d.%02d $((number >> 16)) $(((number >> 8 & 255) + 1))

fill() {
    sed -e "s/@VERSION@/$version/g; s/@RELEASE@/$release/g; s/@BEYOND@/$beyond/g" \
        -e "s|@DATE@|$(date -R -d "@${SOURCE_DATE_EPOCH:-$(date +%s)}")|" \
        -e "s|@MAINTAINER@|${DEBFULLNAME:-sstage local build} <${DEBEMAIL:-local-build@sstage.invalid}>|" "$1"
}

./install.sh "$built" /usr "$tree"
programs=("$tree"/usr/{bin,lib/sstage,libexec/sstage}/*)
strip --strip-unneeded --remove-section=.comment "${programs[@]}"
gzip -9n "$tree"/usr/share/man/*/*
doc=$tree/usr/share/doc/sstage
install -D -m 644 -t "$doc" ../README.md
install -D -m 644 -t "$doc/docs" ../docs/*.*
./notices.py | gzip -9n >"$doc/libraries.txt.gz"

case $format in
deb)
    mv "$tree"/usr/share/zsh/{site-functions,vendor-completions}
    { cat deb/copyright && sed 's/^$/./; s/^/ /' ../LICENSE-MIT; } >"$doc/copyright"
    fill deb/changelog >"$work/debian/changelog"
    fill deb/control >"$work/debian/control"
    gzip -9n <"$work/debian/changelog" >"$doc/changelog.gz"
    mkdir "$tree/DEBIAN"
    (cd "$tree" && find usr -type f -exec md5sum {} + >DEBIAN/md5sums)
    cd "$work"
    # The plugin's spank_* symbols come from whichever Slurm program loads it.
    dpkg-shlibdeps --warnings=0 "${programs[@]}"
    dpkg-gencontrol -P"$tree"
    dpkg-deb --root-owner-group -Zxz -z1 --build "$tree" "$out"
    ;;
rpm)
    install -D -m 644 -t "$tree/usr/share/licenses/sstage" ../LICENSE-*
    fill rpm/sstage.spec >"$work/sstage.spec"
    rpmbuild --quiet -bb --define "_topdir $work" --define "_rpmdir $work/out" \
        --define "tree $tree" "$work/sstage.spec"
    cp -v "$work"/out/*/*.rpm "$out"
    ;;
esac
