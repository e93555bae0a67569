# accelerate launch --config_file recipes/accelerate/two_cpus.yaml -m pair_agent train LOGS -o MODEL
# MULTI_CPU would silently start one process without MPI. This starts two, hides the GPUs, and they talk over gloo.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_processes: 2
num_machines: 1
gpu_ids: "-1,-2"
mixed_precision: "no"
