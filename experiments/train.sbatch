#!/usr/bin/env bash
# Trains on GPU nodes, and goes back into the queue at each time limit until the run is finished.
# With attn-jax on the PATH, and a folder that all nodes see:
#
#   sbatch experiments/train.sbatch CONFIG --out FOLDER [KEY=VALUE ...]
#
# Options before the file's name outrank those below. --ntasks-per-node=8 gives one task a GPU.
#SBATCH --job-name=attn-jax
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

# The warning goes to the tasks, which save and exit with 143, and not to this shell. scancel ends
# this shell too, so a cancelled job stays cancelled. The first task to exit must not kill one that
# is still saving, nor leave the others waiting for it until the time limit.
srun --kill-on-bad-exit=0 --wait=120 attn-jax train "$@"
status=$?

# Bounded, since a run whose start outlasts the time limit would come back for ever.
if [ $status -eq 143 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "${MAX_RESTARTS:-50}" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
