#!/bin/bash
# Takes promtool out of the distribution's package, which would otherwise start a server.
#
#   promtool.sh DIR
set -euo pipefail
if [ -x "$1/promtool" ]; then exit 0; fi
mkdir -p "$1"
to=$(realpath "$1")
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
# Before Debian 13 it has no package of its own.
if apt-cache show promtool &>/dev/null; then package=promtool; else package=prometheus; fi
apt-get -qq -o APT::Sandbox::User=root download $package
dpkg-deb --fsys-tarfile ./*.deb | tar -x ./usr/bin/promtool
install usr/bin/promtool "$to"
