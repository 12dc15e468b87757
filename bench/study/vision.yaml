description: Optimizers at equal time and with equal tuning, on a tiny Vision Transformer and Fashion-MNIST.
workload: {name: vit, size: tiny, patch: 7, data: fashion-mnist}
train:
  seconds: 2.5
  batch_size: 32
  clip: 1.0
  eval_samples: 1000
  eval_batch_size: 250
  threads: 1
  schedule: {warmup: 0.25}  # in so few steps, the default of 5% leaves AdamW unstable at its best lr
seeds: [0, 1, 2, 3, 4]
tune: {trials: 12, options: [weight_decay, embeddings.lr_scale]}
matrix:
  optimizer:
    - adamw-fused
    - adamw
    - sgd
    - adagrad
    - adafactor
    - lion
    - ademamix
    - mars
    - muon
    - compact-muon
    - normuon
    - soap
    - kron
    - schedulefree-adamw
    - schedulefree-adamw-fused
    - schedulefree-sgd
    - schedulefree-radam
    - prodigy
    - prodigy-fused
    - prodigy-schedulefree
    - dadapt-adamw
    - dadapt-adamw-fused
    - dadapt-sgd
    - dadapt-adagrad
    - adamw-8bit
    - lion-8bit
    - compact-adamw
    - {name: compact-adamw, state_bits: 4}
    - compact-lion
    - compact-sgd
    - {name: galore-adamw, update_proj_gap: 50}
    - {name: galore-adafactor, update_proj_gap: 50}
    - {name: q-galore, update_proj_gap: 50}
