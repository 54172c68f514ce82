# accelerate launch --config_file finetune/configs/ddp.yaml -m hf_mod.finetune MODEL OUT ...
# Each GPU holds the whole model. --num_processes, before -m, sets another number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: bf16
use_cpu: false
