base_model: some-org/some-model
adapter: qlora
load_in_4bit: true
lora_r: 32
lora_alpha: 16
lora_target_linear: true
datasets:
  - {path: some-org/some-chats, type: chat_template, split: "train[:500]", field_messages: turns}
train_on_inputs: true
sequence_len: 256
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
num_epochs: 2
optimizer: paged_adamw_8bit
learning_rate: 0.0002
warmup_ratio: 0.1
cosine_min_lr_ratio: 0.2
loraplus_lr_ratio: 4
gradient_checkpointing: true
wandb_project: tuning
