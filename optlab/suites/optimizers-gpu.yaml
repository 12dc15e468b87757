description: Every family of optimizer at its defaults, on four blocks of LLaMA 1B under bf16 autocast.
# The text is small, so the run is kept short. Set workload.data to a larger corpus to go on.
# Few wide blocks keep the GPU busy; many narrow ones would time the launching of kernels.
workload: {name: llama, size: 1b, depth: 4}
train: {steps: 405, batch_size: 16, clip: 1.0, eval_samples: 128}
seeds: [0, 1, 2]
vary:
  optimizer:
    - adamw
    - adamw-fused
    - sgd
    - adafactor
    - muon
    - adamw-8bit
    - paged-adamw-8bit
    - lion-8bit
    - dadapt-adamw
    - prodigy
    - schedulefree-adamw
    - galore-adamw
    - galore-adamw-8bit
    - q-galore
    - compact-adamw
    - compact-muon
    - compact-lion
    - prodigy-fused
    - dadapt-adamw-fused
    - schedulefree-adamw-fused
    - soap
    - kron
    - normuon
    - ademamix
    - mars
    - lion
    - prodigy-schedulefree
  precision: [bf16-mixed]
