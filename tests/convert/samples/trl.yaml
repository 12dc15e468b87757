model_name_or_path: some-org/some-model
model_revision: v2
dtype: bfloat16
use_peft: true
lora_r: 4
lora_target_modules: [q_proj, v_proj]
load_in_4bit: true
dataset_name: some-org/some-chats
assistant_only_loss: true
packing: true
max_steps: 50
logging_steps: 5
