#!/bin/bash
# The whole pipeline inside one job on one node, for clusters that allow no work on the login node.
# From the workspace, with Fournée's environment active:  sbatch pipeline.sbatch NAME

#SBATCH --job-name=fournee
#SBATCH --nodes=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --time=04:00:00
#SBATCH --requeue
# Three minutes before the limit, training saves and stops. Submit the job again to go on.
#SBATCH --signal=B:USR1@180

exec fournee run "$@"
