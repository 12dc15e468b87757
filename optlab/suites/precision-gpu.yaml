description: Every precision, eager and compiled, on GPT layers wide enough for FP8 to gain.
workload: {name: gpt, depth: 4, heads: 32, width: 4096, context: 512}
train: {steps: 100, batch_size: 8, clip: 1.0, eval_samples: 64}
seeds: [0, 1, 2]
matrix:
  optimizer: [{name: adamw, lr: 1e-4}]
  precision:
    [fp32, tf32, bf16-mixed, fp16-mixed, bf16-true, bf16-master, fp16-master, fp16-lean, fp8-te, fp8-ao, mxfp8-ao, int8-ao]
  compile: [eager, {name: inductor, cold: false}]
