#!/bin/bash
# Lays down sstage's files, for `make install` and for the packages. It enables nothing.
#
#   install.sh BUILD_DIR PREFIX [DESTDIR]
set -euo pipefail
umask 022
built=$(realpath "$1") prefix=${2%/}
case $2 in
/*) ;;
*) echo "PREFIX must be an absolute path, not $2" >&2 && exit 2 ;;
esac
to=$(realpath -m "${3:-}$prefix/")
cd "$(dirname "$0")"

# Copies a file that names sstage's paths, which are written as if under /usr.
place() {
    local text mode=644
    text=$(<"$1")
    for folder in bin lib libexec share; do
        text=${text//"/usr/$folder/sstage"/"$prefix/$folder/sstage"}
    done
    if [ -x "$1" ]; then mode=755; fi
    install -D -m $mode /dev/stdin "$2/${1##*/}" <<<"$text"
}

install -D -t "$to/bin" "$built/sstage"
install -D -m 644 "$built/libspank_sstage.so" "$to/lib/sstage/spank_sstage.so"
install -D -t "$to/libexec/sstage" "$built"/{prolog,epilog,epilog-slurmctld,exchange,objects}
for file in plugstack.conf sstage.toml sudoers enroot-hook.sh alerts.yml; do place "$file" "$to/share/sstage"; done
for file in sstage-prune.{service,timer}; do place "$file" "$to/lib/systemd/system"; done
install -D -m 644 -t "$to/share/sstage/examples" examples/*.toml
"$built/sstage" write-manual "$to/share"
