#!/bin/bash
# Starts a cluster for the campaign, and runs it there. Its logs go to TARGET_DIR/soak.tar.gz.
#
#   run.sh TARGET_DIR JOBS SEED
set -euo pipefail
target=$(realpath "$1")
cd "$(dirname "$0")/.."
# Few inodes are quick to use up, but kept results need some.
inodes=$((4096 + 6 * $2))
export TOOLS=$target/tools SCRATCH_N1=ext4:512M:$inodes SCRATCH_N2=tmpfs:128M:$inodes
export CONF='EpilogSlurmctld=/usr/libexec/sstage/epilog-slurmctld
MinJobAge=600'
# Under `required`, a hook that fails drains its node.
export SETUP='
sed -i s/^optional/required/ /usr/share/sstage/plugstack.conf
install -m 440 /usr/share/sstage/sudoers /etc/sudoers.d/sstage
install /lab/soak/task.sh /usr/local/bin/soak-task
useradd --system keeper'
exec tools/cluster.sh env -i -C /lab PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    /usr/bin/python3 -B -u -m soak --jobs "$2" --seed "$3" --logs-fd 3 3>"$target/soak.tar.gz"
