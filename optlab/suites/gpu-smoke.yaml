description: One short trial of every family of technique on a GPU, to show that each takes effect. No download.
# Sized for eight minutes on an H100, as an estimate: 28 trials at 8 s, mostly start-up, with 10 s
# more for each of four Triton optimizers, 30 s for cudagraphs and 60 s for each inductor cell.
# Two blocks keep compiling short. The width makes tensors large enough to page and to take FP8.
# FP8 and LoRA need extras; without them those three cells are unavailable.
workload: {name: gpt, depth: 2, heads: 8, width: 512, context: 128}
train: {steps: 45, batch_size: 16, eval_samples: 32, eval_every: 0, timeout: 150}
seeds: [0]
vary:
  optimizer:
    - adamw
    - adamw-fused
    - muon
    - adamw-8bit
    - paged-adamw-8bit
    - {name: galore-adamw, update_proj_gap: 20}
    - {name: q-galore, update_proj_gap: 20, int8_weights: true}
    - compact-adamw
    - compact-muon
    - prodigy-fused
    - dadapt-adamw-fused
    - schedulefree-adamw-fused
  precision: [fp32, tf32, bf16-mixed, fp16-mixed, bf16-true, bf16-master, fp16-lean, fp8-te, fp8-ao]
  compile: [eager, cudagraphs, inductor, {name: inductor, mode: reduce-overhead, cold: false}]
  layers: [plain, int8, bitnet]
  adapter: [none, lora]
  checkpointing: [none, recompute, offload]
  update: [after-backward, in-backward]
