description: Optimizers at equal time and with equal tuning, on a Vision Transformer of 43M parameters and Fashion-MNIST.
workload: {name: vit, depth: 6, heads: 12, width: 768, patch: 4, data: fashion-mnist}
train: {seconds: 30, batch_size: 256, clip: 1.0, eval_batch_size: 1000}
seeds: [0, 1, 2]
tune: {trials: 12, options: [weight_decay, embeddings.lr_scale]}
matrix:
  precision: [bf16-mixed]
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
    - paged-adamw-8bit
    - torchao-adamw-8bit
    - torchao-adamw-4bit
    - flash-adamw
