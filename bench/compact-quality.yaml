description: CompactAdamW against torch's AdamW on the nanogpt-cpu recipe, over paired seeds.
# The target is the reference gpt, with a faster bf16 matmul for CPUs that emulate it.
workload: {target: "widened.py:gpt", data: shakespeare, depth: 4, heads: 4, width: 128, context: 64}
train:
  steps: 2000
  batch_size: 12
  clip: 1.0
  schedule: {name: cosine, warmup: 100, min_ratio: 0.1}
  eval_every: 0
  threads: 1
seeds: [0, 1, 2]
matrix:
  optimizer:
    - &recipe {name: adamw, lr: 1e-3, betas: [0.9, 0.99], weight_decay: 0.1}
    - {<<: *recipe, name: compact-adamw}
  precision: [fp32, bf16-true]
exclude: [{optimizer: adamw, precision: bf16-true}]
