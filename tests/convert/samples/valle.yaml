dataset:
  training: ["./voices/first/", "./voices/second/"]
  validation: []
  use_hdf5: False
  hdf5_name: data.h5
  workers: 0

models:
  - name: ar
    tokens: 256
    len: 16
    dim: 64

hyperparameters:
  batch_size: 2
  gradient_accumulation_steps: 2
  gradient_clipping: 10
  optimizer: Adamw
  learning_rate: 1.0e-3
  scheduler_type: ""

evaluation:
  batch_size: 4
  frequency: 50
  size: 8
  temperature: 1.0

trainer:
  iterations: 1_000
  save_frequency: 4
  save_on_oom: True
  save_on_quit: False
  load_state_dict: False
  load_states: True
  strict_loading: False
  restart_step_count: False
  weight_dtype: bfloat16
  amp: True
  backend: local
  deepspeed:
    zero_optimization_level: 0
    use_compression_training: False

optimizations:
  bitsandbytes: True
  injects: False
  linear: False
  embedding: True
  optimizers: True
  dadaptation: False
  bitnet: False
  fp8: False
  tensorrt: True
  unsloth: False
