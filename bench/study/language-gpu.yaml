description: Every optimizer, with equal tuning, on a GPT of 19M parameters and Tiny Shakespeare.
# The text is small, so the run is kept short. Set workload.data to a larger corpus to go on.
workload: {name: gpt, size: medium, width: 512, heads: 8, tie: false, dropout: 0.2, data: shakespeare}
train: {steps: 1000, batch_size: 64, clip: 1.0}
seeds: [0, 1, 2]
tune: {trials: 6}
matrix:
  precision: [bf16-mixed]
  optimizer:
    - adamw
    - adamw-fused
    - adam
    - sgd
    - adagrad
    - adafactor
    - muon
    - adam-8bit
    - adamw-8bit
    - paged-adamw-8bit
    - sgd-8bit
    - adagrad-8bit
    - lion-8bit
    - dadapt-adam
    - dadapt-adamw
    - dadapt-sgd
    - dadapt-adagrad
    - prodigy
    - schedulefree-adamw
    - schedulefree-sgd
    - schedulefree-radam
    - {name: galore-adamw, update_proj_gap: 200}
    - {name: galore-adafactor, update_proj_gap: 200}
    - {name: galore-adamw-8bit, update_proj_gap: 200}
    - {name: q-galore, update_proj_gap: 200}
    - compact-adamw
    - {name: compact-adamw, state_bits: 4}
    - compact-lion
    - compact-sgd
    - prodigy-fused
    - dadapt-adamw-fused
    - schedulefree-adamw-fused
    - torchao-adamw-8bit
    - torchao-adamw-4bit
    - flash-adamw
