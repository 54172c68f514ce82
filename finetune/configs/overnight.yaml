# hf-mod finetune MODEL OUT --recipe finetune/configs/overnight.yaml --data TEXT
# A starting point for eight GPUs: 131,072 tokens in a step. Its rates have not been tuned at that size.
train: lora
routers_first: 0.05
max_minutes: 480
steps: 10000
length: 2048
batch_size: 2
accumulate: 4
warm_up: 50
gradient_checkpointing: true
save_every: 100
eval_every: 100
eval_windows: 16
