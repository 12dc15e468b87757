description: Six optimizers and two precisions on a tiny GPT, with no download.
# Many short samples, since a few long ones make the seeds scatter more than the optimizers.
workload: {name: gpt, size: tiny, context: 8, tie: false}
train:
  steps: 80
  batch_size: 32
  clip: 1.0
  schedule: {name: cosine, warmup: 20, min_ratio: 0.1}
  eval_samples: 256
  eval_batch_size: 256
  eval_every: 16
  threads: 1  # the model is too small to gain from more, and one thread times more steadily
seeds: [0, 1, 2, 3, 4]
matrix:
  optimizer:
    - {name: adamw, lr: 5e-3}
    - {name: compact-adamw, lr: 5e-3}
    - {name: adafactor, lr: 0.05}
    - {name: sgd, lr: 0.2}
    - {name: galore-adamw, update_proj_gap: 20}
    - prodigy
  precision: [fp32, bf16-true]
exclude: [{optimizer: [adafactor, sgd, galore-adamw, prodigy], precision: bf16-true}]
