"""Generating the DeepSpeed config for a cell."""

import math
from pathlib import Path
from typing import Any

import torch

from optlab.catalog.option import Options
from optlab.catalog.parallel import OFFLOADS, ZERO_OPTIONS
from optlab.config.ds_config import read_ds_config
from optlab.errors import InvalidError
from optlab.worker.meters.storage import dtype_name
from optlab.worker.train.run import Run

EngineConfig = dict[str, Any]

_LARGEST_BUCKET = 500_000_000
_BY_SUITE = {
    "train_batch_size": "train.batch_size, train.accumulation and ranks",
    "train_micro_batch_size_per_gpu": "train.batch_size",
    "gradient_accumulation_steps": "train.accumulation",
    "gradient_clipping": "train.clip",
}


def engine_config(run: Run, options: Options, lrs: list[float]) -> EngineConfig:
    """Our defaults, then the user's file, then what the cell decides and no file may change."""
    config = _defaults(run, options)
    decided = _decided(run, options, lrs)
    if path := options.get("ds_config"):
        theirs = read_ds_config(Path(path))
        theirs.pop("scheduler", None)  # it became the option of that name
        if theirs.pop("optimizer", None):
            run.recorder.notes.append(
                f"The optimizer in {Path(path).name} is not used: the suite's own takes its place."
            )
        _check_agreement(theirs, decided, Path(path).name)
        config = _merged(config, theirs)
    return _merged(config, decided)


def _defaults(run: Run, options: Options) -> EngineConfig:
    params = list(run.model.parameters())
    # DeepSpeed's own default allocates 2 GB for the bucket, however small the model is.
    bucket = min(_LARGEST_BUCKET, max(param.numel() for param in params))
    zero: EngineConfig = {"reduce_bucket_size": bucket}
    if options["stage"] == 3:
        vectors = (param.numel() for param in params if param.ndim < 2)
        zero["stage3_prefetch_bucket_size"] = bucket
        zero["stage3_param_persistence_threshold"] = max(vectors, default=0)
    for key in OFFLOADS[options["offload"]]:
        zero[key] = {"pin_memory": run.device.type != "cpu"}
    config: EngineConfig = {"zero_optimization": zero}
    if run.weight_dtype == torch.float16:
        config["fp16"] = {"hysteresis": 1}  # as fp16-master does without DeepSpeed
    if run.autocast_dtype:
        config["torch_autocast"] = {"lower_precision_safe_modules": []}  # reduce in fp32
    return config


def _decided(run: Run, options: Options, lrs: list[float]) -> EngineConfig:
    train = run.cell.train
    zero = {key: options[key] for key in ("stage", *ZERO_OPTIONS) if key in options}
    zero |= {key: {"device": "cpu"} for key in OFFLOADS[options["offload"]]}
    config: EngineConfig = {
        "train_batch_size": train.batch_size * train.accumulation * run.ranks.size,
        "train_micro_batch_size_per_gpu": train.batch_size,
        "gradient_accumulation_steps": train.accumulation,
        "gradient_clipping": train.clip,  # left out, it is 1
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": run.weight_dtype == torch.bfloat16},
        "fp16": _fp16(run) if run.weight_dtype == torch.float16 else {"enabled": False},
        # The engine switches off an autocast that it was not told of.
        "torch_autocast": {"enabled": run.autocast_dtype is not None},
    }
    if run.autocast_dtype:
        config["torch_autocast"]["dtype"] = dtype_name(run.autocast_dtype)
    if scheduler := options.get("scheduler"):
        config["scheduler"] = _scheduler(run, scheduler, lrs)
    return config


def _fp16(run: Run) -> EngineConfig:
    precision = run.cell.choices["precision"]
    options, power = precision.options, math.log2(precision.options["init_scale"])
    if options["tolerance"] or "threshold" in options or not power.is_integer() or power < 0:
        raise InvalidError(
            f"{precision.label}: DeepSpeed's loss scaler has no tolerance or threshold, and its "
            "init_scale is 1 or a higher power of two. Leave them out."
        )
    window = max(1, 2**14 // (run.ranks.size * run.cell.train.accumulation))
    return {
        "enabled": True,
        "loss_scale": 0,
        "initial_scale_power": int(power),
        "loss_scale_window": options.get("scale_window", window),
        "min_loss_scale": max(1, math.ceil(options["min_loss_scale"])),
    }


def _scheduler(run: Run, scheduler: Options, lrs: list[float]) -> EngineConfig:
    """`lrs` has the lr of each parameter group."""
    kind, train = scheduler["type"], run.cell.train
    params: EngineConfig = {}
    if kind.startswith("Warmup"):
        params["warmup_num_steps"] = max(2, train.schedule.warmup_steps(train.steps))
    if kind in ("WarmupLR", "WarmupDecayLR"):
        # Left out, WarmupDecayLR peaks at 0.001 whatever the optimizer's lr.
        params["warmup_max_lr"] = lrs if len(set(lrs)) > 1 else lrs[0]
    if kind in ("WarmupDecayLR", "WarmupCosineLR"):
        params["total_num_steps"] = train.steps
    given = {key: value for key, value in scheduler.get("params", {}).items() if value != "auto"}
    return {"type": kind, "params": params | given}


def _check_agreement(theirs: EngineConfig, decided: EngineConfig, file: str) -> None:
    pairs = [(key, theirs[key], decided[key], by) for key, by in _BY_SUITE.items() if key in theirs]
    for section in ("bf16", "fp16", "torch_autocast"):
        pairs += [
            (f"{section}.{key}", value, decided[section][key], "precision")
            for key, value in theirs.get(section, {}).items()
            if key in decided[section]
        ]
    for key, value, ours, by in pairs:
        if value != ours:
            raise InvalidError(
                f"{file} sets {key} to {value}, and this cell's {by} to {ours}. "
                'Make them agree, or write "auto" in the file.'
            )


def _merged(base: EngineConfig, over: EngineConfig) -> EngineConfig:
    merged = dict(base)
    for key, value in over.items():
        both = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both else value
    return merged
