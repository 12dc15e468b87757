"""The training arguments of Hugging Face's Trainer, and of ms-swift, which extends them."""

import math
import re
from pathlib import Path
from typing import Any

from optlab.catalog.option import Option, as_switch, canonical
from optlab.config.document import Document, read_document
from optlab.convert import deepspeed
from optlab.convert.config import AMOUNT, ANY, COUNT, FLAG, SHARE, TEXT, WHOLE, Config
from optlab.convert.draft import STAND_IN_MODULES, Draft
from optlab.convert.trainer_optimizer import convert_optimizer, step_per_parameter
from optlab.files import existing

KEYS = re.compile(
    r"(optim|optim_\w+|learning_rate|adam_beta\d|adam_epsilon|lr_scheduler_\w+|warmup_(steps|ratio)"
    r"|torch_compile\w*|(gradient|activation)_checkpointing|per_device_\w+|max_grad_norm|max_steps"
    r"|num_train_epochs|output_dir|model_name_or_path|(use_)?galore\w*|(train|sft|tuner)_type)"
)
_SWIFT_KEYS = re.compile(r"(use_)?galore\w*|(train|sft|tuner)_type")
_TRAINER = {
    "learning_rate": 5e-5,
    "weight_decay": 0.0,
    "adam_beta2": 0.999,
    "schedule": "linear",
    "batch_size": 8,
    "checkpointing": False,
}
_SWIFT = {
    "learning_rate": 1e-5,
    "weight_decay": 0.1,
    "adam_beta2": 0.95,
    "schedule": "cosine",
    "batch_size": 1,
    "checkpointing": True,
}
_SHAPES = {
    "linear": "linear",
    "polynomial": "linear",
    "cosine": "cosine",
    "cosine_with_restarts": "cosine",
    "cosine_with_min_lr": "cosine",
    "cosine_warmup_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
    "warmup_stable_decay": "wsd",
}


def is_swift(config: Config) -> bool:
    # LLaMA-Factory has GaLore keys of the same names, on Trainer's own defaults.
    return any(map(_SWIFT_KEYS.fullmatch, config.names())) and not config.has("finetuning_type")


def convert(config: Config, draft: Draft, swift: bool = False) -> None:
    defaults = dict(_SWIFT if swift else _TRAINER)
    _workload(config, draft)
    _sizes(config, draft, defaults)
    if _adapter(config, draft, swift) and swift:
        defaults["learning_rate"] = 1e-4
    convert_optimizer(config, draft, defaults)
    _schedule(config, draft, defaults)
    _precision(config, draft)
    _deepspeed(config, draft)
    draft.set_ranks(config, config.first("nproc_per_node", "num_processes", "num_gpus"))
    _compile(config, draft)
    key = config.first("gradient_checkpointing", "activation_checkpointing")
    if config.take(key, FLAG, defaults["checkpointing"]):
        offload = config.section(f"{key}_kwargs").take("offload", FLAG)
        draft.attempt("checkpointing", {"name": "offload" if offload else "recompute"}, config, key)
    step_per_parameter(config, draft)
    config.drop("set parallel: fsdp2, which shards by block", "fsdp", "fsdp_config")


def convert_swift(config: Config, draft: Draft) -> None:
    convert(config, draft, swift=True)


def _workload(config: Config, draft: Draft) -> None:
    model = config.take(config.first("model_name_or_path", "model", "model_id_or_path"), TEXT)
    length = config.first("max_length", "max_seq_length", "block_size", "cutoff_len")
    if model:
        folder = _existing(model, draft)
        draft.workload = {"name": "hf", "model": str(folder or model)}
        if context := config.take(length, COUNT):
            draft.workload["context"] = context
    else:
        config.drop("the stand-in workload keeps its short context", length)
    for option, keys in (
        ("data", ("train_file", "dataset", "dataset_name")),
        ("val_data", ("validation_file", "val_dataset")),
    ):
        value = config.take(key := config.first(*keys), Option("strings")) or []
        if len(value) == 1 and (path := _existing(value[0], draft)) and path.is_file():
            if draft.stands_in:
                draft.attempt_workload({option: str(path)}, config, key)
            else:
                draft.workload[option] = str(path)
        elif value:
            config.drop(f"it is not one file here; set workload.{option} to yours", key)
    if model and "data" not in draft.workload:
        draft.notes.append("optlab's built-in text stands in for your data. Set workload.data.")


def _existing(name: str, draft: Draft) -> Path | None:
    path = existing(draft.folder, name) or existing(Path.cwd(), name)
    return path and path.resolve()


def _sizes(config: Config, draft: Draft, defaults: dict[str, Any]) -> None:
    if (steps := config.take("max_steps", Option("int", minimum=None), 0)) > 0:
        draft.train["steps"] = steps
    why = "max_steps overrides it" if steps > 0 else "optlab counts updates; set train.steps"
    config.drop(why, "num_train_epochs")
    batch = config.first("per_device_train_batch_size", "batch_size")
    draft.set_train("batch_size", config, batch, COUNT, defaults["batch_size"])
    draft.set_train("accumulation", config, "gradient_accumulation_steps", COUNT)
    draft.set_train("clip", config, "max_grad_norm", AMOUNT, 1.0)
    draft.set_train("eval_batch_size", config, "per_device_eval_batch_size", COUNT)
    draft.set_train("workers", config, "dataloader_num_workers", WHOLE)
    draft.set_seed(config)
    for setting, key, strategy in (
        ("eval_every", "eval_steps", config.first("eval_strategy", "evaluation_strategy")),
        ("save_every", "save_steps", "save_strategy"),
    ):
        when, every = config.take(strategy, ANY), config.take(key, AMOUNT)
        if as_switch(when) is False:
            draft.train[setting] = 0
            config.drop(f"{strategy} is no", key)
        elif str(when or "steps").lower() != "steps":
            config.drop(f"optlab counts updates; set train.{setting}", strategy, key)
        elif every and every < 1 and steps <= 0:
            config.drop("it is a share of max_steps, which is not set", key)
        elif every:
            draft.train[setting] = math.ceil(every * steps if every < 1 else every)


def _adapter(config: Config, draft: Draft, swift: bool) -> bool:
    key = config.first("train_type", "tuner_type", "sft_type", "finetuning_type")
    galore = any("galore" in name for name in config.names())
    kind = config.take_word(key, (), "lora" if swift and not galore else None)
    if kind is None and swift:
        draft.notes.append("With no train_type, the suite trains every weight; ms-swift adds LoRA.")
    if kind not in (None, "full", "lora"):
        config.drop(f"optlab has no {kind}, so the suite trains every weight", key)
    if kind != "lora":
        return False
    draft.choose("adapter", "lora")
    draft.set_option("adapter", "rank", config, config.first("lora_rank", "lora_r"), 8)
    draft.set_option("adapter", "alpha", config, "lora_alpha", 32 if swift else None)
    draft.set_option("adapter", "dropout", config, "lora_dropout", 0.05 if swift else None)
    key = config.first("target_modules", "lora_target_modules")
    targets = config.take(key, Option("strings")) or ["all-linear"]
    if list(map(canonical, targets)) not in (["alllinear"], ["all"]):
        if draft.stands_in and not set(targets) <= set(STAND_IN_MODULES):
            config.drop("they are your model's modules; name them in targets with it", key)
        else:
            draft.axes["adapter"]["targets"] = targets
    return True


def _schedule(config: Config, draft: Draft, defaults: dict[str, Any]) -> None:
    kind = config.take_word("lr_scheduler_type", _SHAPES, defaults["schedule"])
    steps, ratio = (
        config.take("warmup_steps", Option("float", maximum=1e12)),
        config.take("warmup_ratio", Option("float", below=1)),
    )
    if steps and ratio:
        config.drop("warmup_steps overrides it", "warmup_ratio")
    warmup = steps or ratio or 0
    if kind == "constant" and warmup:
        config.drop("Trainer's constant schedule has no warm-up", "warmup_steps", "warmup_ratio")
        warmup = 0
    schedule = {
        "name": _SHAPES.get(kind, "constant"),
        "warmup": int(warmup) if warmup >= 1 else warmup,
    }
    draft.train["schedule"] = schedule
    extra, lr = config.section("lr_scheduler_kwargs"), draft.axes["optimizer"].get("lr")
    if kind not in _SHAPES:
        why = f"optlab has no {kind} schedule, so a constant one stands in after the warm-up"
        config.drop(why, "lr_scheduler_type")
    elif kind == "polynomial" and extra.take("power", AMOUNT, 1.0) != 1:
        extra.drop("optlab's decay is linear, which is power 1", "power")
    elif schedule["name"] == "cosine":
        if extra.take("num_cycles", AMOUNT) not in (None, 1 if "restarts" in kind else 0.5):
            extra.drop("optlab's cosine falls once", "num_cycles")
    elif kind == "warmup_stable_decay":
        _stable_decay(extra, draft)
    if kind == "polynomial" or kind.endswith("min_lr") or kind == "warmup_stable_decay":
        floor = extra.take(extra.first("min_lr", "lr_end"), Option("float", maximum=lr))
        rate = extra.take(extra.first("min_lr_rate", "min_lr_ratio"), SHARE)
        if min_ratio := rate or (floor and floor / lr):
            schedule["min_ratio"] = float(f"{min_ratio:.12g}")
    extra.drop_rest(f"optlab's {schedule['name']} schedule has no such option")


def _stable_decay(extra: Config, draft: Draft) -> None:
    schedule = draft.train["schedule"]
    decay, stable = extra.take("num_decay_steps", WHOLE), extra.take("num_stable_steps", WHOLE)
    if decay is not None and stable is not None:
        total = int(schedule["warmup"]) + stable + decay
        if draft.train.setdefault("steps", max(total, 1)) != total:
            extra.drop("optlab's decay ends with the run", "num_stable_steps")
    if decay is not None and "steps" in draft.train:
        schedule["decay"] = min(1.0, decay / draft.train["steps"])
    else:
        extra.drop("it needs max_steps, to become a share of the run", "num_decay_steps")
    if (shape := extra.take_word("decay_type", (), "cosine")) != "linear":
        extra.drop("optlab's wsd decays linearly", "decay_type")
        draft.notes.append(f"The schedule decays linearly, where Trainer's decay is {shape}.")


def _precision(config: Config, draft: Draft) -> None:
    bf16, fp16 = config.take("bf16", FLAG), config.take("fp16", FLAG)
    if bf16 and fp16:
        raise config.error("fp16", "fp16 and bf16 are both set, which Trainer refuses too")
    if bf16 or fp16:
        draft.choose("precision", "bf16-mixed" if bf16 else "fp16-mixed")
    if config.take("tf32", FLAG):
        draft.attempt("precision", {"name": "tf32"}, config, "tf32")
    key = config.first("torch_dtype", "dtype")
    dtype = (config.take_word(key, ()) or "float32").removeprefix("torch.")
    if dtype in ("bfloat16", "bf16", "float16", "fp16", "half"):
        half = "bf16" if dtype.startswith("b") else "fp16"
        if draft.name_of("adapter") == "lora":
            draft.choose("precision", f"{half}-mixed")
            draft.axes["adapter"]["cast_frozen"] = True
        elif half == "bf16":
            draft.choose("precision", "bf16-true")
        else:
            draft.choose("precision", "fp16-mixed")
            config.drop("fp16-mixed keeps the weights that it trains in fp32", key)
    elif dtype not in ("float32", "fp32", "float"):
        config.drop(f"optlab trains no {dtype} weights, so fp32 stands in", key)


def _deepspeed(config: Config, draft: Draft) -> None:
    if not (value := config.peek("deepspeed")) or as_switch(value) is False:
        return
    if isinstance(value, dict) or str(value).lstrip().startswith("{"):
        inner = config.section("deepspeed")
    elif preset := re.fullmatch(r"(?:default-)?zero([0-3])([_-]offload)?", str(value).lower()):
        zero: dict[str, Any] = {"stage": int(preset[1])}
        for key in ("offload_optimizer", "offload_param")[: zero["stage"] - 1] if preset[2] else ():
            zero[key] = {"device": "cpu"}
        inner = Config(Document({"zero_optimization": zero}, config.take("deepspeed", TEXT)))
    elif path := _existing(config.take("deepspeed", TEXT), draft):
        inner = Config(read_document(path))
        draft.included.append(inner)
    else:
        config.drop("there is no such file here, so the suite runs without DeepSpeed", "deepspeed")
        return
    if draft.name_of("precision") == "bf16-true":
        draft.choose("precision", "bf16-mixed")  # which the engine turns into its own kind
    draft.axes.get("adapter", {}).pop("cast_frozen", None)
    deepspeed.apply(inner, draft)


def _compile(config: Config, draft: Draft) -> None:
    backend = config.take_word("torch_compile_backend", ["aot_eager"])
    wanted = config.take("torch_compile", FLAG)
    if wanted or backend or config.has("torch_compile_mode"):
        if backend == "eager":
            why = "dynamo's eager backend is a debugging aid, so the suite compiles nothing"
            config.drop(why, "torch_compile", "torch_compile_backend", "torch_compile_mode")
            return
        choice = {"name": "aot-eager" if backend == "aot_eager" else backend or "inductor"}
        key = (
            "torch_compile_backend"
            if backend
            else config.first("torch_compile", "torch_compile_mode")
        )
        if draft.attempt("compile", choice, config, key) and choice["name"] == "inductor":
            draft.set_option("compile", "mode", config, "torch_compile_mode")
        else:
            config.drop("only inductor has modes", "torch_compile_mode")
