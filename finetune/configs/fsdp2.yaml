# accelerate launch --config_file finetune/configs/fsdp2.yaml -m hf_mod.finetune MODEL OUT ...
# The backbone's matrices are split over the GPUs. hf-mod chooses what to wrap, so no wrapping policy is needed.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: bf16
use_cpu: false
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
  fsdp_cpu_ram_efficient_loading: false
  fsdp_offload_params: false
