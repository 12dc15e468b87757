# Run with `optlab run suite.yaml`. `optlab list` shows every name, and `optlab plan` what would run.
workload: {target: "my_model.py:make", width: 64}  # or a reference model: {name: gpt, size: tiny}
train:
  steps: 200
  batch_size: 32
  clip: 1.0
  schedule: {name: cosine, warmup: 20, min_ratio: 0.1}
  eval_samples: auto  # as many validation samples as keep evaluation a small part of a trial
seeds: [0, 1, 2]  # with one seed, a difference cannot be told from noise
matrix:  # every combination; the first values are the baseline
  optimizer:
    - {name: adamw, lr: 3e-3}
    - prodigy
    - schedulefree-adamw
  precision: [fp32, bf16-mixed]
# tune: {trials: 6}  # the same learning-rate search for every optimizer
