#!/usr/bin/env bash
set -euo pipefail
RANK=32
mkdir -p logs

# Full fine-tuning in little memory.
CUDA_VISIBLE_DEVICES=0 \
swift sft \
    --train_type full \
    --dataset some-org/some-instructions \
    --num_train_epochs 1 \
    --learning_rate "${LR:-1e-3}" \
    --lr_scheduler_type cosine_with_min_lr \
    --lr_scheduler_kwargs '{"min_lr_rate": 0.1}' \
    --per_device_train_batch_size=2 \
    --use_galore true \
    --galore_rank $RANK \
    --galore_target_modules attn mlp \
    --galore_optim_per_parameter true \
    --galore_quantization true \
    --galore_proj_quant true \
    --galore_proj_bits 8 \
    --output_dir "$OUT" 2>&1 | tee logs/sft.txt
