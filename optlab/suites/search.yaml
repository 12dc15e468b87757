description: The workload that `optlab search` takes when given none. A tiny GPT, with no download.
workload: {name: gpt, size: tiny, tie: false}
train:
  steps: 300
  batch_size: 12
  clip: 1.0
  eval_samples: 512
  eval_batch_size: 256
  threads: 1
  schedule: {warmup: 0.25}  # in so few steps, the default of 5% leaves AdamW unstable at its best lr
