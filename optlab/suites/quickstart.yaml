description: Five optimizers and two precisions on a tiny GPT, with no download.
workload: {name: gpt, size: tiny, tie: false}
train:
  steps: 100
  batch_size: 16
  clip: 1.0
  schedule: {name: cosine, warmup: 20, min_ratio: 0.1}
  eval_samples: 96
  eval_batch_size: 48
  threads: 1  # the model is too small to gain from more, and one thread times more steadily
seeds: [0, 1, 2]
matrix:
  optimizer:
    - {name: adamw, lr: 5e-3}
    - {name: muon, lr: 1e-2}
    - {name: compact-adamw, lr: 5e-3}
    - {name: sgd, lr: 0.3}
    - prodigy
  precision: [fp32, bf16-true]
exclude: [{optimizer: [sgd, prodigy], precision: bf16-true}]
