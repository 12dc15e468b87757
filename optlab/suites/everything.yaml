description: Every value of every axis, one at a time, on a tiny GPT. It shows what this machine can run.
# Three values cannot train alone, and their rows say what they need: tensorrt, nf4 and bnb-embedding.
workload: {name: gpt, size: tiny}
train: {steps: 55, batch_size: 8, eval_samples: 64, eval_batch_size: 32, eval_every: 0}
seeds: [0]
vary:
  optimizer:
    - adamw
    - adamw-fused
    - adam
    - sgd
    - adagrad
    - adafactor
    - muon
    - adam-8bit
    - adamw-8bit
    - paged-adamw-8bit
    - sgd-8bit
    - adagrad-8bit
    - lion-8bit
    - dadapt-adam
    - dadapt-adamw
    - dadapt-sgd
    - dadapt-adagrad
    - prodigy
    - schedulefree-adamw
    - schedulefree-sgd
    - schedulefree-radam
    - {name: galore-adamw, update_proj_gap: 50}
    - {name: galore-adafactor, update_proj_gap: 50}
    - {name: galore-adamw-8bit, update_proj_gap: 50}
    - {name: q-galore, update_proj_gap: 50}
    - compact-adamw
    - compact-muon
    - compact-lion
    - compact-sgd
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
  precision:
    [fp32, tf32, bf16-mixed, fp16-mixed, bf16-true, bf16-master, fp16-master, fp16-lean, fp8-te, fp8-ao, mxfp8-ao, int8-ao]
  compile: [eager, aot-eager, inductor, cudagraphs, tensorrt]
  layers: [plain, int8, nf4, bnb-embedding, bitnet, qat-int8]
  adapter: [none, lora]
  checkpointing: [none, recompute, offload]
  update: [after-backward, in-backward]
  cross_entropy: [full, chunked]
  parallel: [single, ddp, fsdp2, deepspeed]
