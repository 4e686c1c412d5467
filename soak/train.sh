#!/bin/bash
# Installed as `soak-train`: a rank of a training run. It notes in NOTES the save that it starts from,
# and then makes three more, of which each node holds only its own shard.
#
#   soak-train NOTES
shopt -s nullglob
notes=$1 run=${SLURM_RESTART_COUNT:-0} rank=$SLURM_PROCID first=0
cd "${SSTAGE_DIR:-/nowhere}/ckpt" || exit 0

if [ -e latest ]; then first=$(<latest) first=${first#step_}; fi
note=$notes/$run.$rank
{ echo "$first" && cat /dev/null "step_$first"/*; } >"$note.loading" && mv "$note.loading" "$note.resumed" || exit

for ((step = first + 1; step <= first + 3; step++)); do
    sleep 0.6 || exit
    mkdir -p step_$step && printf '%-20000s\n' "shard $notes $run $step $rank" >"step_$step/rank-$rank.json" || exit
    : >"$notes/$run.$step.$rank.at"
    if [ "$rank" != 0 ]; then continue; fi
    until arrived=("$notes/$run.$step".*.at) && [ ${#arrived[@]} = "$SLURM_NTASKS" ]; do
        sleep 0.1 && ((SECONDS < 200)) || exit
    done
    echo "marker $notes $run $step $SLURM_NTASKS" >step_$step/_CHECKPOINT_METADATA &&
        echo step_$step >latest.tmp && mv latest.tmp latest || exit
    : >"$notes/$run.$step.saved"
done
