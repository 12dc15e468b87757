description: Four optimizers, tuned alike and given equal time, on a tiny GPT with no download.
workload: {name: gpt, size: tiny, context: 32, tie: false}
train:
  seconds: 2
  batch_size: 12
  clip: 1.0
  schedule: {warmup: 0.25}  # in so few steps, the default of 5% leaves AdamW unstable at its best lr
  eval_samples: 256
  eval_batch_size: 256
  threads: 1  # the model is too small to gain from more, and one thread times more steadily
seeds: [0, 1, 2, 3, 4]
tune: {trials: 4}
matrix:
  optimizer:
    - {name: adamw-fused, lr: 4e-3}
    - {name: compact-adamw, lr: 4e-3}
    - {name: compact-muon, lr: 0.015}
    - {name: sgd, lr: 0.2}
