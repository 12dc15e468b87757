description: Every optimizer, with equal tuning, on a tiny GPT and Tiny Shakespeare.
workload: {name: gpt, size: tiny, tie: false, data: shakespeare}
train: {steps: 400, batch_size: 12, clip: 1.0, eval_samples: 512, eval_batch_size: 128, threads: 1}
seeds: [0, 1, 2]
tune: {trials: 6}
matrix:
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
    - {name: galore-adamw, update_proj_gap: 50}
    - {name: galore-adafactor, update_proj_gap: 50}
    - {name: galore-adamw-8bit, update_proj_gap: 50}
    - {name: q-galore, update_proj_gap: 50}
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
