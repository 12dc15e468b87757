description: One optimizer of each family at its defaults, on a tiny GPT. Add tune.trials=6 for a fair order of losses.
workload: {name: gpt, size: tiny}
train: {steps: 300, batch_size: 12, clip: 1.0, eval_samples: 192, eval_batch_size: 48}
seeds: [0, 1, 2]
vary:
  optimizer:
    - adamw
    - sgd
    - adafactor
    - muon
    - adamw-8bit
    - lion-8bit
    - dadapt-adamw
    - prodigy
    - schedulefree-adamw
    - {name: galore-adamw, update_proj_gap: 50}
    - compact-adamw
    - compact-muon
    - prodigy-fused
    - soap
    - kron
    - normuon
    - ademamix
    - mars
    - lion
    - prodigy-schedulefree
