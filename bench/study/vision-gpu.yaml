description: Every optimizer, with equal tuning, on a Vision Transformer of 43M parameters and Fashion-MNIST.
workload: {name: vit, depth: 6, heads: 12, width: 768, patch: 4, data: fashion-mnist}
train: {steps: 1000, batch_size: 256, clip: 1.0, eval_batch_size: 1000}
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
