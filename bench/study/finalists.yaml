description: The leaders on the language workload, on eight seeds that took no part in choosing them.
workload: {name: gpt, size: tiny, tie: false, data: shakespeare}
train: {steps: 400, batch_size: 12, clip: 1.0, eval_samples: 512, eval_batch_size: 128, threads: 1}
seeds: [3, 4, 5, 6, 7, 8, 9, 10]
tune: {trials: 6}
matrix:
  optimizer:
    - adamw
    - muon
    - schedulefree-radam
    - schedulefree-adamw
    - {name: galore-adamw, update_proj_gap: 50}
    - {name: galore-adamw, update_proj_gap: 50, scale: 1.0}
    - compact-adamw
    - {name: compact-adamw, state_bits: 4}
    - {name: prodigy, use_bias_correction: true}
