description: nanoGPT's published CPU recipe on Tiny Shakespeare.
workload: {name: gpt, data: shakespeare, depth: 4, heads: 4, width: 128, context: 64}
train:
  steps: 2000
  batch_size: 12
  clip: 1.0
  schedule: {name: cosine, warmup: 100, min_ratio: 0.1}
  eval_every: 250
seeds: [0]
matrix:
  optimizer:
    - {name: adamw, lr: 1e-3, betas: [0.9, 0.99], weight_decay: 0.1}
