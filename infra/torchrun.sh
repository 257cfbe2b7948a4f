#!/bin/sh
# Trains under a torchrun of your own. Run it in the workspace, which every machine must see.
#
#   fournee run NAME --until tokenize               once
#   sh torchrun.sh NAME HOST:PORT MACHINES RANK     on each machine; HOST is that of RANK 0
#   fournee run NAME                                once: finds training done, and does the rest
set -eu
name=$1 endpoint=$2 machines=$3 rank=$4

for stage in dry_run train; do
    torchrun --nnodes "$machines" --node-rank "$rank" --nproc-per-node "${PROCESSES:-gpu}" \
        --master-addr "${endpoint%:*}" --master-port "${endpoint#*:}" \
        -m fournee.tasks "$stage" "$name"
done
