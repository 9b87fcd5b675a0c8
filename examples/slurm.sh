#!/bin/sh
# Two hosts of eight GPUs, with a task for each GPU: sbatch slurm.sh OUTPUT [FLAGS]
#SBATCH --nodes 2
#SBATCH --ntasks-per-node 8
#SBATCH --gpus-per-node 8
set -eu
output=$1
shift
MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export MASTER_ADDR
srun --kill-on-bad-exit shardweave doctor --folder "$output"
srun --kill-on-bad-exit shardweave train --output "$output" "$@"
