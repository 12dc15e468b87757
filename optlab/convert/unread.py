"""What to say of a key that no converter has read, and whether it changes the training."""

import re
from typing import Any

from optlab.catalog.option import as_switch


class Harmless(str):
    """The reason for leaving out a key that does not change the training."""


_LOGS = r"""(.*[._])?(logs?|logging|logger|report|wandb|swanlab|trackio|mlflow|comet|tensorboard
    |otel|hub|tqdm|print|verbose|profiler|monitor|debug|plot)([._].*)?|(overwrite_)?output_dir
    |run_name|project(_name)?|wall_clock_breakdown|include_\w*(tokens|tkps)\w*|(hf_use_auth_)?token"""
_SAVING = r"""(trainer\.|checkpoint\.)?((no_)?saves?_.*|keep_(last|best|interval)\w*|export_\w+)
    |evals?_.*|evaluation\..*|do_(train|eval|predict)|metric_for_best_model|greater_is_better
    |load_best_model_at_end|predict_with_generate|\w+_full_eval|add_version|merge_lora
    |test_datasets|dataset_mixture\.(seed|test_split_size)"""
_SPEED = r"""attn_impl\w*|(flash|sdp|xformers|flex)_att\w+|\w*_kernels?|liger_\w+|use_cache
    |(gradient|activation)_checkpointing_kwargs\..*|use_reentrant_gc|low_cpu_mem_usage|device_map
    |dataloader_(pin|persistent|prefetch)\w+|\w+_num_(proc|workers)|dataset_prepared_path|cache_dir
    |overwrite_cache|load_from_cache_file|pad_to_sequence_len|padding_free|experts_impl\w*|strict
    |ddp_\w+|local_rank|master_(port|addr)|standalone|remove_unused_columns|torchdistx_path
    |skip_prepare_dataset|experimental_skip_move_to_device|use_(scatter|sonic)moe|flex_attn_\w+\..*
    |tokenizer_type|model_type|zero_optimization\.\w*(bucket_size|partitions|pin_memory)"""
_LACKING = r"""label_smoothing\w*|neftune\w+|(peft_)?use_dora|pissa_init|use_llama_pro
    |use_\w+_loss|enable_dft_loss|group_by_length|early_stop\w+|auto_find_batch_size|mask_history
    |lr_quadratic_warmup|cosine_constant_lr_ratio|(dataset_)?streaming|dataloader_drop_last|gptq
    |lora_fan_in_fan_out|(special_)?tokens(\..*)?|eo[st]_tokens?|resize_\w*(vocab|embeddings)\w*
    |\w+_parallel_size|relora\w*|lisa_\w+|use_(apollo|badam|adam_mini)|loss_watchdog\w+"""
_REASONS = {
    _LACKING: "optlab has no such setting",
    _LOGS: Harmless("it concerns logs or output files"),
    _SAVING: Harmless("it concerns evaluation or saved files"),
    _SPEED: Harmless("it concerns loading, speed or memory"),
    "config|config_file": "it names another file of settings; convert that file",
    "resume_from_checkpoint": "name the weights to start from in train.init_from",
    "max_(train_)?samples": "take a slice in workload.split, such as train[:1000]",
    "lr_groups": "give these modules their lr in the optimizer's param_groups",
    r"qat\..*": "set layers: qat-int8, which has its own grid",
    r"loras\b.*": "set adapter: lora, with your model's workload",
}


def why_unread(key: str, value: Any) -> str:
    """`key` is dotted. A key that is not known to be harmless counts as changing the training."""
    if value in (None, "", []):
        return Harmless("it is empty")
    if value == "auto":
        return Harmless("it is auto, so optlab's own choice applies")
    for pattern, why in _REASONS.items():
        if re.fullmatch(pattern, key[:200], re.VERBOSE):
            off = not isinstance(why, Harmless) and (value == 0 or as_switch(value) is False)
            return Harmless("it is off") if off else why
    return "the converter does not read it"
