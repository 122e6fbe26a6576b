#!/bin/bash
# Trains on any number of nodes. Five minutes before the time limit, or on preemption, the job saves and
# goes back in the queue, and then continues. Options given to sbatch win over those below:
#   sbatch --nodes=4 --gpus-per-node=8 configs/slurm/train.sbatch job.json [--key value]...
#SBATCH --job-name=shardrun
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

# Some versions of Slurm do not pass sbatch's --cpus-per-task on to srun.
[[ -z $SLURM_CPUS_PER_TASK ]] || export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK
# The job watches its own tasks, and they exit with 75 when it stops.
srun --kill-on-bad-exit=0 "${SHARDRUN:-shardrun}" train "$@" --requeue
