description: nanoGPT's published GPU recipe on Tiny Shakespeare.
# Its published best validation loss is 1.4697.
# The model overfits before the end, so compare the lowest point of the curve and not the last.
workload: {name: gpt, data: shakespeare, depth: 6, heads: 6, width: 384, context: 256, dropout: 0.2}
train:
  steps: 5000
  batch_size: 64
  clip: 1.0
  schedule: {name: cosine, warmup: 100, min_ratio: 0.1}
  eval_every: 250
seeds: [0]
matrix:
  optimizer:
    - {name: adamw-fused, lr: 1e-3, betas: [0.9, 0.99], weight_decay: 0.1}
  precision: [bf16-mixed]
  compile: [inductor]
