description: Ways to save memory, one at a time, on LLaMA 1B under bf16 autocast. The baseline needs a 40 GB card.
workload: {name: llama, size: 1b}
train: {steps: 205, batch_size: 12, eval_samples: 32, eval_every: 0}
seeds: [0, 1]
vary:
  optimizer:
    - {name: adamw, lr: 3e-4}
    - adafactor
    - {name: adamw-8bit, lr: 3e-4}
    - {name: paged-adamw-8bit, lr: 3e-4}
    - {name: compact-adamw, lr: 3e-4}
    - {name: compact-adamw, lr: 3e-4, state_bits: 4}
    - galore-adamw
    - galore-adamw-8bit
    - {name: q-galore, int8_weights: true}
  precision: [bf16-mixed, bf16-true, bf16-master, fp16-lean]
  adapter: [none, lora]
  checkpointing: [none, recompute, offload]
  update: [after-backward, in-backward]
