#!/bin/bash
#SBATCH --job-name=clusters --nodes=4 --requeue
#SBATCH --stage-out=ckpt:/pfs/runs/%x:resume+live
#SBATCH --prune-checkpoints=/pfs/runs/%x:3
srun python3 train.py --save "$SSTAGE_DIR/ckpt" "$@" &&
    srun --ntasks-per-node=1 sstage sync    # so that Slurm sees it if the results do not get home
