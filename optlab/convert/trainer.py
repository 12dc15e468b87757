"""The training arguments of Hugging Face's Trainer, and of the tools that extend them."""

import math
import re
from typing import Any

from optlab.catalog.option import Option, as_switch
from optlab.config.document import Document, read_document
from optlab.config.ds_config import dtype_of
from optlab.convert import deepspeed
from optlab.convert.config import AMOUNT, ANY, COUNT, FLAG, POSITIVE, TEXT, WHOLE, Config
from optlab.convert.draft import Draft
from optlab.convert.tools import AXOLOTL, LLAMA_FACTORY, SWIFT, TRAINER, TRL, Arguments, Tool
from optlab.convert.trainer_adapter import HALVES, convert_adapter, convert_quantization
from optlab.convert.trainer_optimizer import convert_optimizer, finish_optimizer
from optlab.convert.trainer_schedule import convert_schedule
from optlab.convert.trainer_workload import convert_workload
from optlab.convert.unread import Harmless

_SWIFT_TOTAL_BATCH = 16
_FUSED_LOSSES = (
    "use_liger_kernel",
    "liger_fused_linear_cross_entropy",
    "cut_cross_entropy",
    "chunked_cross_entropy",
)


def convert(config: Config, draft: Draft, tool: Tool = TRAINER) -> None:
    args = Arguments(config.document, config.path, config.outcomes, config.defaults, tool)
    convert_workload(args, draft)
    _length(args, draft)
    _batches(args, draft)
    convert_adapter(args, draft)
    convert_optimizer(args, draft)
    convert_schedule(args, draft)
    _precision(args, draft)
    convert_quantization(args, draft)
    _deepspeed(args, draft)
    _fsdp(args, draft)
    draft.set_ranks(args, args.key("ranks"))
    _compile(args, draft)
    _checkpointing(args, draft)
    _cross_entropy(args, draft)
    finish_optimizer(args, draft)


def _length(args: Arguments, draft: Draft) -> None:
    epochs = args.key("num_train_epochs")
    if (steps := args.take("max_steps", Option("int", minimum=None), 0)) > 0:
        draft.train["steps"] = steps
        args.drop(Harmless("max_steps overrides it"), epochs)
    elif args.has(epochs) or not draft.stands_in or "data" in draft.workload:
        draft.train["epochs"] = args.read("num_train_epochs", POSITIVE)
    for setting, key, strategy in (
        ("eval_every", "eval_steps", args.key("eval_strategy")),
        ("save_every", "save_steps", "save_strategy"),
    ):
        when, every = args.take(strategy, ANY), args.take(key, Option("float", minimum=None))
        if as_switch(when) is False:
            draft.train[setting] = 0
            args.drop(Harmless(f"{strategy} is no"), key)
        elif str(when or "steps").lower() != "steps" or (every and every < 1 and steps <= 0):
            args.drop(Harmless(f"train.{setting} counts updates"), strategy, key)
        elif every and every > 0:
            draft.train[setting] = math.ceil(every * steps if every < 1 else every)


def _batches(args: Arguments, draft: Draft) -> None:
    batch = draft.train["batch_size"] = args.read("batch_size", COUNT)
    key, default = "gradient_accumulation_steps", None
    if args.tool is SWIFT:
        ranks = args.take(args.key("ranks"), COUNT) or 1
        default = math.ceil(_SWIFT_TOTAL_BATCH / batch / ranks)
    elif args.tool is AXOLOTL and not args.has(key) and (total := args.take("batch_size", COUNT)):
        default = max(1, total // batch)
    draft.set_train("accumulation", args, key, COUNT, default)
    draft.set_train("clip", args, "max_grad_norm", AMOUNT, 1.0)
    draft.set_train("eval_batch_size", args, args.key("per_device_eval_batch_size"), COUNT)
    draft.set_train("workers", args, "dataloader_num_workers", WHOLE)
    draft.set_seed(args)


def _precision(args: Arguments, draft: Draft) -> None:
    fp16 = args.take("fp16", FLAG)
    bf16 = args.take("bf16", FLAG, None if fp16 else args.tool.defaults.get("bf16"))
    if bf16 and fp16 and args.tool is not AXOLOTL:
        raise args.error("fp16", "fp16 and bf16 are both set, which Trainer refuses too")
    mixed = "bf16" if bf16 else "fp16" if fp16 else None
    weights = _weights(args, draft, mixed)
    if args.tool is SWIFT and weights is None and fp16 is None and args.has(args.key("dtype")):
        mixed = mixed or "fp16"  # its choice for fp32 weights
    if weights and draft.name_of("adapter") == "lora":
        draft.choose("precision", f"{weights}-mixed")
        draft.axes["adapter"]["cast_frozen"] = True
    elif weights == "bf16":
        draft.choose("precision", "bf16-true")
    elif weights or mixed:
        draft.choose("precision", f"{weights or mixed}-mixed")
        if weights:
            args.drop("fp16-mixed keeps the weights that it trains in fp32", args.key("dtype"))
    if args.take("tf32", FLAG):
        if "precision" in draft.axes:
            args.drop(Harmless("the matrix products run in half precision"), "tf32")
        else:
            draft.choose("precision", "tf32")
    args.drop("set precision: fp8-ao or fp8-te", *["fp8"] * bool(args.take("fp8", FLAG)))


def _weights(args: Arguments, draft: Draft, mixed: str | None) -> str | None:
    """The half type of the loaded weights, or None for fp32."""
    if args.tool is AXOLOTL:
        forced = [half for key, half in HALVES.items() if args.take(key, FLAG)]
        return mixed or next(iter(forced), None)
    if args.take("pure_bf16", FLAG):
        return "bf16"
    if args.tool is LLAMA_FACTORY:  # which casts the weights that it trains to fp32
        return mixed if draft.name_of("adapter") == "lora" else None
    key = args.key("dtype")
    dtype = dtype_of(args.take(key, TEXT) or "float32")
    unset = args.tool is SWIFT and not args.has(key)
    if not draft.stands_in and (unset or args.at(key).value == "auto"):
        dtype = "float16" if mixed == "fp16" else "bfloat16"
        draft.warn(f"The weights keep the checkpoint's dtype, which the suite takes to be {dtype}.")
    elif not draft.stands_in and args.tool is TRAINER and not args.has(key):
        draft.notes.append(
            "The config names no dtype, so the weights are fp32. In transformers 5 they keep the "
            "checkpoint's dtype unless your script sets one."
        )
    if dtype not in (*HALVES, "float32"):
        args.drop(f"optlab trains no {dtype} weights, so fp32 stands in", key)
    return HALVES.get(dtype)


def _deepspeed(args: Arguments, draft: Draft) -> None:
    if not (value := args.peek("deepspeed")) or as_switch(value) is False:
        args.take("deepspeed", ANY)
        return
    if isinstance(value, dict) or str(value).lstrip().startswith("{"):
        inner = args.section("deepspeed")
    elif preset := re.fullmatch(r"(?:default-)?zero([0-3])([_-]offload)?", str(value).lower()):
        zero: dict[str, Any] = {"stage": int(preset[1])}
        for key in ("offload_optimizer", "offload_param")[: zero["stage"] - 1] if preset[2] else ():
            zero[key] = {"device": "cpu"}
        settings = {"zero_optimization": zero, "gradient_clipping": "auto"}
        inner = Config(Document(settings, args.take("deepspeed", TEXT)))
    elif path := draft.existing(args.take("deepspeed", TEXT)):
        inner = Config(read_document(path))
        draft.included.append(inner)
    else:
        args.drop("there is no such file here, so the suite runs without DeepSpeed", "deepspeed")
        return
    _keep_fp32_copies(draft)
    draft.axes.get("adapter", {}).pop("cast_frozen", None)
    if "gradient_clipping" not in inner.names() and draft.train["clip"] != 1:
        draft.train["clip"] = 1.0
        args.drop(Harmless("DeepSpeed clips at 1 unless its own config says so"), "max_grad_norm")
    deepspeed.apply(inner, draft)


def _keep_fp32_copies(draft: Draft) -> None:
    """DeepSpeed and Accelerate's FSDP update fp32 weights, whatever type was loaded."""
    if draft.name_of("precision") == "bf16-true":
        draft.choose("precision", "bf16-mixed")


def _fsdp(args: Arguments, draft: Draft) -> None:
    keys = [key for key in ("fsdp", "fsdp_config") if args.take(key, ANY)]
    if not keys or as_switch(args.peek("fsdp")) is False:
        return
    _keep_fp32_copies(draft)
    draft.attempt("parallel", {"name": "fsdp2", "ranks": 1}, args, keys[0])
    args.drop(Harmless("fsdp2 shards each block in its own way"), *keys[1:], "fsdp_version")
    if as_switch(args.at("fsdp_config").peek("activation_checkpointing")):
        draft.attempt("checkpointing", {"name": "recompute"}, args, "fsdp_config")


def _checkpointing(args: Arguments, draft: Draft) -> None:
    key = args.key("checkpointing")
    if as_switch(args.take("activation_offloading", ANY) or False) is not False:
        args.take(key, ANY)
        key, name = "activation_offloading", "offload"
    elif str(args.peek(key)).startswith("offload"):
        name = args.take(key, TEXT).removesuffix("_disk")
    elif not args.take("disable_gradient_checkpointing", FLAG) and args.read("checkpointing", FLAG):
        name = "offload" if args.section(f"{key}_kwargs").take("offload", FLAG) else "recompute"
    else:
        return
    if draft.name_of("checkpointing") != name:
        draft.attempt("checkpointing", {"name": name}, args, key)


def _cross_entropy(args: Arguments, draft: Draft) -> None:
    """Each of these computes the loss without holding all the logits."""
    asked = [key for key in map(args.key, _FUSED_LOSSES) if args.take(key, FLAG)]
    if args.tool is TRL and args.peek("loss_type") in (None, "nll", "chunked_nll"):
        asked += ["loss_type"] * (args.take("loss_type", TEXT, "chunked_nll") != "nll")
    if "cutcrossentropy" in str(args.peek("plugins")).lower():
        asked.append("plugins")
    plugins = args.take("plugins", Option("strings")) or []
    if not all(re.search(r"\.(cut_cross_entropy|liger|kernels)\.", each) for each in plugins):
        args.drop("optlab runs none of this tool's plugins", "plugins")
    if asked and draft.workload.get("task", "causal") == "causal":
        draft.attempt("cross_entropy", {"name": "chunked"}, args, asked[0])


def _compile(config: Config, draft: Draft) -> None:
    backend = config.take_word("torch_compile_backend", ["aot_eager"])
    wanted = config.take("torch_compile", FLAG)
    if wanted or backend or config.has("torch_compile_mode"):
        if backend == "eager" or ":" in (backend or ""):  # a suite would read that as module:name
            fault = "is a debugging aid" if backend == "eager" else "is not one of dynamo's"
            why = f"the {backend} backend {fault}, so the suite compiles nothing"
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
            config.drop(Harmless("only inductor has modes"), "torch_compile_mode")
