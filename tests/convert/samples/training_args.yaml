output_dir: out/tuned
optim: galore_adamw
optim_args: "rank=16, update_proj_gap=3"
optim_target_modules: [attn, mlp]
learning_rate: 2e-3
adam_beta2: 0.98
weight_decay: 0.05
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr: 2e-4}
warmup_ratio: 0.1
max_steps: 300
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
gradient_checkpointing: true
bf16: true
torch_compile: false
label_smoothing_factor: 0.1
