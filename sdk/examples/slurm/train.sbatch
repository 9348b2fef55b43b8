#!/bin/bash
# Trains for as many time slots as it takes. Submit it with Lockstep's bin on the PATH:
#
#   sbatch train.sbatch
#
# Two minutes before the limit, Slurm signals the launchers. The job then saves, exits with 75, and is
# put back in the queue. After a node has failed, Slurm does that by itself.
#
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=2
#SBATCH --time=1:00:00
#SBATCH --signal=USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append

srun --cpus-per-task="$SLURM_CPUS_PER_TASK" lockstep run -n 2 -- \
  lockstep-fashion --epochs 100 --checkpoint-dir "saved-$SLURM_JOB_ID" --checkpoint-every 1000 \
  --output "model-$SLURM_JOB_ID.safetensors"
status=$?
if ((status == 75)); then scontrol requeue "$SLURM_JOB_ID"; fi
exit "$status"
