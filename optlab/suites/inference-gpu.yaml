description: Latency, memory, build time and output error of GPT-2 124M, for every backend and precision.
measure: inference
workload: {name: gpt, size: 124m, vocab: 50304}
train: {steps: 500, batch_size: 8, untimed_steps: 20}
seeds: [0, 1]
matrix:
  precision: [fp32, tf32, bf16-mixed, bf16-true, fp16-mixed, fp8-te, fp8-ao]
  compile: [eager, cudagraphs, inductor, {name: inductor, mode: reduce-overhead}, tensorrt]
