#!/bin/bash
#SBATCH --nodes=2
#SBATCH --stage-to-scratch=/common/datasets/fashion-mnist
srun python3 train.py --data "$SSTAGE_DIR/fashion-mnist"
