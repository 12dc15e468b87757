description: Full fine-tuning, LoRA and QLoRA of distilgpt2. Needs the hf extra, and downloads the model once.
workload: {name: hf, model: distilbert/distilgpt2, context: 32}
train: {steps: 30, batch_size: 4, clip: 1.0, eval_samples: 32, eval_every: 15}
seeds: [0, 1]
matrix:
  optimizer:
    - {name: adamw, lr: 1e-4, label: adamw-1e-4}
    - {name: adamw, lr: 1e-3, label: adamw-1e-3}
  layers: [plain, int8, nf4]
  adapter: [none, lora]
# Adapters take the larger lr, and quantized layers train through adapters alone.
exclude:
  - {optimizer: adamw-1e-4, adapter: lora}
  - {optimizer: adamw-1e-3, adapter: none}
  - {layers: int8, adapter: none}
  - {layers: nf4, adapter: none}
