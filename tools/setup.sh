#!/bin/bash
# Installs what each named job needs on Debian or Ubuntu, if it is missing. No package here brings
# a service, and a Slurm that the machine has is left as it is.
#
#   setup.sh build|cluster|demo|test|apptainer|objects|loaders|workflows|vm|bench|lint|deny|deb|rpm ...
set -euo pipefail
cd "$(dirname "$0")/.."
PATH=$PATH:/usr/sbin:/sbin
as_root=()
if [ "$(id -u)" != 0 ]; then as_root=(sudo); fi

packages=()
for job in "$@"; do
    case $job in
    build) packages+=(build-essential libclang-dev pkg-config) ;;
    cluster) packages+=(e2fsprogs iproute2 procps python3 sudo ${SUITE:+debootstrap debian-archive-keyring}) ;;
    demo) packages+=(dataset-fashion-mnist) ;;
    test) packages+=(acl attr bzip2 debian-archive-keyring debootstrap erofs-utils fuse3 git libfuse3-dev lz4 man-db p7zip-full squashfs-tools squashfuse strace xz-utils zip zstd) ;;
    apptainer | deny) ;;
    objects) packages+=(iproute2 openssl) ;;
    loaders | workflows) packages+=(python3-pip) ;;
    vm) packages+=(openssh-client qemu-system-x86 qemu-utils) ;;
    bench) packages+=(fuse3 libfuse3-dev openssl python3 rclone rsync squashfs-tools squashfuse time unzip zip zstd) ;;
    lint) packages+=(git python3-venv shellcheck) ;;
    deb) packages+=(dpkg-dev lintian) ;;
    rpm) packages+=(rpm) ;;
    *) echo "setup.sh: unknown job $job" >&2 && exit 2 ;;
    esac
done

if ! command -v apt-get >/dev/null; then
    echo "This is not Debian or Ubuntu; going on in the hope that it has the like of: ${packages[*]}" >&2
    exit 0
fi
# A package is built for the machine's own Slurm. Only a machine with none gets the distribution's headers.
if [[ " $* " =~ \ (deb|rpm)\  && -z ${SLURM_INCLUDE:-} ]] && ! command -v sbatch >/dev/null; then
    packages+=(libslurm-dev)
fi

# The second round brings back what the first removed, as apt does with a backport that is too new.
for _ in 1 2; do
    missing=()
    for package in "${packages[@]}"; do
        # shellcheck disable=SC2016 # dpkg's own variable
        state=$(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null || :)
        if [[ $state != installed* ]]; then missing+=("$package"); fi
    done
    if [ ${#missing[@]} = 0 ]; then break; fi
    echo "Installing ${missing[*]}" >&2
    apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300)
    # One unreachable third-party source should not stop us; a missing package still does.
    "${apt[@]}" update || :
    "${apt[@]}" install -y --no-install-recommends "${missing[@]}" </dev/null
done

if [[ " $* " == *" cluster "* && -n ${SUITE:-} ]]; then
    "${as_root[@]}" tools/slurm-root.sh "$SUITE" "$SLURM_ROOT"
fi
from_conda=("${as_root[@]}" env "PATH=$PATH" tools/conda.sh)
if [[ " $* " == *" apptainer "* ]]; then "${from_conda[@]}" apptainer apptainer; fi
if [[ " $* " == *" objects "* ]]; then "${from_conda[@]}" seaweedfs weed; fi
if [[ " $* " == *" deny "* ]]; then "${from_conda[@]}" cargo-deny cargo-deny; fi
if [[ " $* " == *" test "* ]]; then tools/promtool.sh "${CARGO_TARGET_DIR:-target}/tools"; fi
linters=${CARGO_TARGET_DIR:-target}/linters
if [[ " $* " == *" lint "* && ! -x $linters/bin/mypy ]]; then
    python3 -m venv "$linters"
    "$linters/bin/pip" install -q --disable-pip-version-check ruff==0.12.12 mypy==1.17.1
fi
