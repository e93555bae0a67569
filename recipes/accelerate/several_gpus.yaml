# accelerate launch --config_file recipes/accelerate/several_gpus.yaml -m pair_agent train LOGS -o MODEL
# Pass --num_processes before -m for another number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
num_machines: 1
gpu_ids: all
mixed_precision: "no"  # each command has its own precision setting
