#!/bin/bash
# Runs a program that was written for torchrun, with one process for each GPU. Five minutes before the time
# limit the program gets SIGUSR1, and has four to save and exit; the job then goes back in the queue.
#   sbatch --nodes=4 --gpus-per-node=8 configs/slurm/run.sbatch [FLAG]... train.py [ARGUMENT]...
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
srun --kill-on-bad-exit=0 "${SHARDRUN:-shardrun}" run --requeue --max_restarts 3 --shutdown_timeout 240 "$@"
