#!/usr/bin/env bash
# Trains on two machines, and when its time is nearly up saves and queues itself again:
#   sbatch examples/train.sbatch unet.onnx --images images --masks masks --epochs 200 --out run
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@300
set -u

out_of_time=false
# The signal goes to the ranks themselves, which finish their step and save. srun would take it as an order to kill.
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID.0"' USR1

srun --mpi=pmix --kill-on-bad-exit ortrain train "$@" --resume &
job=$!
wait $job
status=$?
if $out_of_time; then
  wait $job
  scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
