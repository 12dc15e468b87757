description: Ways to save memory, one at a time, on a small GPT with a small batch.
workload: {name: gpt, size: small}
train: {steps: 55, batch_size: 4, eval_samples: 32, eval_every: 0}
seeds: [0, 1]
vary:
  optimizer:
    - adamw
    - adafactor
    - adamw-8bit
    - compact-adamw
    - {name: compact-adamw, state_bits: 4}
    - {name: galore-adamw, update_proj_gap: 50}
    - {name: q-galore, update_proj_gap: 50, int8_weights: true}
  precision: [fp32, bf16-mixed, bf16-true, bf16-master]
  adapter: [none, lora]
  checkpointing: [none, recompute]
  update: [after-backward, in-backward]
