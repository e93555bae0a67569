# accelerate launch --config_file recipes/accelerate/one_gpu.yaml -m pair_agent train LOGS -o MODEL
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_processes: 1
num_machines: 1
mixed_precision: "no"  # each command has its own precision setting
