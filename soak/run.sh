#!/bin/bash
# Starts a cluster for the campaign, and runs it there. Its logs go to TARGET_DIR/soak-SEED.tar.gz.
#
#   run.sh TARGET_DIR JOBS SEED      PROFILE is as for tools/cluster.sh
set -euo pipefail
target=$(realpath "$1")
cd "$(dirname "$0")/.."
# Few inodes are quick to use up, but kept results need some.
inodes=$((8192 + 2 * $2))
export TOOLS=$target/tools NODES=8 NETWORKS=1 SCRATCH=ext4:512M:$inodes
export SCRATCH_N2=tmpfs:128M:$inodes SCRATCH_N6=tmpfs:128M:$inodes
export SHOWN='/var/cache/sstage/apptainer /var/cache/sstage/seaweedfs'
export CONF='EpilogSlurmctld=/usr/libexec/sstage/epilog-slurmctld
MaxArraySize=100000
MinJobAge=120'
export SETUP='/lab/soak/set-up.sh /lab; /lab/tools/s3-server.sh /var/lib/s3 >/run/s3.pid'
exec tools/cluster.sh env -i -C /lab PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    /usr/bin/python3 -B -u -m soak --jobs "$2" --seed "$3" --logs-fd 3 3>"$target/soak-$3.tar.gz"
