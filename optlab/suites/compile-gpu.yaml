description: Every training backend and inductor mode, on GPT-2 124M under bf16 autocast.
workload: {name: gpt, size: 124m, vocab: 50304}
train: {steps: 100, batch_size: 8, clip: 1.0, eval_samples: 32}
seeds: [0, 1, 2]
vary:
  optimizer: [{name: adamw-fused, lr: 6e-4}]
  precision: [bf16-mixed]
  compile:
    - eager
    - aot-eager
    - cudagraphs
    - inductor
    - {name: inductor, mode: reduce-overhead}
    - {name: inductor, mode: max-autotune}
