description: Four axes at equal time, on a GPT of one layer, to check a search against its full matrix.
workload: {name: gpt, size: tiny, depth: 1, context: 32, tie: false, data: shakespeare}
train:
  seconds: 1
  batch_size: 12
  clip: 1.0
  eval_samples: 256
  eval_batch_size: 256
  eval_every: 0
  threads: 1
  schedule: {warmup: 0.25}  # in so few steps, the default of 5% leaves AdamW unstable at its best lr
seeds: [0, 1, 2]
tune: {trials: 12, options: [weight_decay, embeddings.lr_scale]}
matrix:
  optimizer: [adamw-fused, compact-adamw, compact-muon, soap, schedulefree-adamw, adafactor, lion, sgd]
  precision: [fp32, bf16-mixed, bf16-true]
  compile: [eager, {name: inductor, cold: false}]
  checkpointing: [none, recompute]
