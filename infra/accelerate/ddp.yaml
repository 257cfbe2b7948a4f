# A whole copy of the model on each of four GPUs.
#   fournee run NAME --set hardware.accelerate_config=infra/accelerate/ddp.yaml
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 4
