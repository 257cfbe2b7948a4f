# Sharded within each of two machines of eight GPUs, and replicated between them.
#   first machine:   fournee run NAME --set hardware.accelerate_config=infra/accelerate/two-machines.yaml
#   second machine:  fournee join NAME
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 2
num_processes: 16
main_process_ip: 192.0.2.1  # the first machine's address
main_process_port: 29400
fsdp_config:
  fsdp_sharding_strategy: HYBRID_SHARD
  fsdp_state_dict_type: SHARDED_STATE_DICT
