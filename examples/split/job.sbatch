#!/bin/bash
#SBATCH --nodes=4 --ntasks-per-node=2
#SBATCH --stage-to-scratch=shards/*.tar:shards:split
srun python3 read.py "$SSTAGE_DIR/shards"
