description: Five optimizers in two precisions on a tiny GPT, with no download.
workload: {name: gpt, size: tiny}
train:
  steps: 100
  batch_size: 12
  clip: 1.0
  schedule: {name: cosine, warmup: 10, min_ratio: 0.1}
  eval_samples: 96
  eval_batch_size: 48
seeds: [0, 1, 2]
matrix:
  optimizer:
    - {name: adamw, lr: 5e-3}
    - {name: adamw-8bit, lr: 5e-3}
    - {name: muon, lr: 5e-3}
    - {name: sgd, lr: 0.2}
    - prodigy
  precision: [fp32, bf16-true]
exclude: [{optimizer: adamw-8bit, precision: bf16-true}]
