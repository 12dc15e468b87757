description: Latency, memory and output error of a small GPT, by precision, compiler and quantized layers.
measure: inference
workload: {name: gpt, size: small}
train: {steps: 200, batch_size: 1}
seeds: [0, 1, 2]
vary:
  precision: [fp32, bf16-mixed, bf16-true]
  compile: [eager, aot-eager, inductor]
  layers: [plain, int8, nf4]
