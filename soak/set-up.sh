#!/bin/bash
# What the campaign's site needs before Slurm starts.
#
#   set-up.sh CHECKOUT
set -euo pipefail
# Under `required`, a hook that fails drains its node.
sed -i s/^optional/required/ /usr/share/sstage/plugstack.conf
install -m 440 /usr/share/sstage/sudoers /etc/sudoers.d/sstage
install "$1/soak/task.sh" /usr/local/bin/soak-task
install "$1/soak/train.sh" /usr/local/bin/soak-train
useradd --system keeper
