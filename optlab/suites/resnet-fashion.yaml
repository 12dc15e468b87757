description: A small ResNet on Fashion-MNIST for an epoch and a half.
workload: {name: resnet, size: small, stem: strided, data: fashion-mnist}
train:
  steps: 1400
  batch_size: 64
  schedule: {name: cosine, warmup: 100}
  eval_every: 350
  eval_batch_size: 250
seeds: [0]
matrix:
  optimizer:
    - {name: adamw, lr: 5e-3, weight_decay: 0.05}
