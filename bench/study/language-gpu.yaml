description: Optimizers at equal time and with equal tuning, on a GPT of 19M parameters and Tiny Shakespeare.
# The text is small, so the run is kept short. Set workload.data to a larger corpus to go on.
workload: {name: gpt, size: medium, width: 512, heads: 8, tie: false, dropout: 0.2, data: shakespeare}
train: {seconds: 30, batch_size: 64, clip: 1.0}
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
