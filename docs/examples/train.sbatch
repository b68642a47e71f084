#!/usr/bin/env bash
# sbatch [SBATCH_OPTION...] train.sbatch CHECKPOINTS TRAIN_FLAG...
#
# Ten minutes before the time limit, Slurm signals the ranks. They save in CHECKPOINTS, a folder that
# all hosts share, and the job goes back into the queue until the run is done.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=8
#SBATCH --mem=0
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --signal=USR1@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

saved_and_unfinished=75
checkpoints=${1:?usage: sbatch train.sbatch CHECKPOINTS TRAIN_FLAG...}
# A --load among the flags wins: the run starts from there, and later continues in CHECKPOINTS.
flags=(--load "$checkpoints" "${@:2}" --save "$checkpoints")

# scancel and pre-emption send SIGTERM. Wait for the save, and leave it to Slurm whether the job returns.
terminated=false
trap 'terminated=true' TERM

# Some versions of srun do not inherit --cpus-per-task. With one core, a save would stall NCCL.
export SRUN_CPUS_PER_TASK=${SLURM_CPUS_PER_TASK:-8}

# --kill-on-bad-exit would kill the other ranks as the first exits with 75, and hide that code.
code=0
srun --mpi="${SLURM_MPI_TYPE:-pmix}" --kill-on-bad-exit=0 --wait=120 \
  "${EAGERPIPE:-eagerpipe}" train "${flags[@]}" || code=$?

if ((code == saved_and_unfinished)) && ! $terminated; then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$code"
