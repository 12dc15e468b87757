description: Eager against aot-eager and inductor on a tiny GPT, with cold and warm compile times.
workload: {name: gpt, size: tiny}
train: {steps: 200, batch_size: 12, eval_samples: 96, eval_batch_size: 48}
seeds: [0, 1, 2]
vary:
  compile: [eager, aot-eager, inductor]
