description: What each precision does to loss and memory, on a tiny GPT. Most CPUs emulate them, so speed is not ranked.
workload: {name: gpt, size: tiny}
train:
  steps: 100
  batch_size: 8
  clip: 1.0
  eval_samples: 64
  eval_batch_size: 32
  schedule: {warmup: 0.25}  # with less, gradient spikes move the loss more than any precision does
seeds: [0, 1, 2]
vary:
  optimizer: [{name: adamw, lr: 3e-3}]
  precision: [fp32, bf16-mixed, fp16-mixed, bf16-true, bf16-master, fp16-master, fp16-lean, fp8-ao, mxfp8-ao, int8-ao]
