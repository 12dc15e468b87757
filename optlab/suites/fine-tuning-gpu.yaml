description: Full fine-tuning, LoRA and QLoRA of Pythia 1B, with and without checkpointing. Needs the hf extra, and downloads the model once.
workload: {name: hf, model: EleutherAI/pythia-1b, context: 512}
train: {steps: 100, batch_size: 4, clip: 1.0, eval_samples: 32}
seeds: [0, 1, 2]
matrix:
  optimizer:
    - {name: adamw, lr: 3e-5, label: adamw-3e-5}
    - {name: adamw, lr: 3e-4, label: adamw-3e-4}
  precision: [bf16-mixed]
  layers: [plain, int8, nf4]
  adapter: [none, lora]
  checkpointing: [none, recompute]
# Adapters take the larger lr, and quantized layers train through adapters alone.
exclude:
  - {optimizer: adamw-3e-5, adapter: lora}
  - {optimizer: adamw-3e-4, adapter: none}
  - {layers: int8, adapter: none}
  - {layers: nf4, adapter: none}
