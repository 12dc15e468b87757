"""Trainer's `optim` and its options, and the GaLore and Muon of the tools built on it."""

import re
from typing import Any

from optlab import catalog
from optlab.catalog.option import Option
from optlab.convert.config import FLAG, POSITIVE, TEXT, Config
from optlab.convert.draft import STAND_IN_MODULES, Draft
from optlab.convert.tools import AXOLOTL, SWIFT, Arguments
from optlab.convert.trainer_adapter import module_names, only_galore_keys
from optlab.convert.unread import Harmless

_OPTIMIZERS = {
    "adamw": "adamw",
    "adamw_torch": "adamw",
    "adamw_hf": "adamw",
    "adamw_torch_fused": "adamw-fused",
    "adamw_torch_8bit": "torchao-adamw-8bit",
    "adamw_torch_4bit": "torchao-adamw-4bit",
    "adamw_bnb_8bit": "adamw-8bit",
    "adamw_8bit": "adamw-8bit",
    "paged_adamw_8bit": "paged-adamw-8bit",
    "lion_8bit": "lion-8bit",
    "paged_adamw_32bit": "bitsandbytes.optim:PagedAdamW32bit",
    "lion_32bit": "lion",
    "paged_lion_32bit": "bitsandbytes.optim:PagedLion32bit",
    "paged_lion_8bit": "bitsandbytes.optim:PagedLion8bit",
    "sgd": "sgd",
    "adagrad": "adagrad",
    "rmsprop": "torch.optim:RMSprop",
    # torch's Adafactor scales its steps by the weights, and Trainer's does not.
    "adafactor": "transformers.optimization:Adafactor",
    "schedule_free_adamw": "schedulefree-adamw",
    "schedule_free_sgd": "schedulefree-sgd",
    "schedule_free_radam": "schedulefree-radam",
    "galore_adamw": "galore-adamw",
    "galore_adamw_8bit": "galore-adamw-8bit",
    "galore_adafactor": "galore-adafactor",
}
_OF_AXOLOTL = {"muon": "muon", "q_galore_adamw8bit": "q-galore", "flash_adamw": "flash-adamw"}
_SPELLINGS = [name + end for name in _OPTIMIZERS | _OF_AXOLOTL for end in ("", "_layerwise")]
_OPTIM_ARGS = {
    "sgd": "momentum dampening nesterov",
    "adagrad": "lr_decay eps",
    "rmsprop": "momentum alpha eps centered",
    "adamw_torch_[48]bit": "block_size bf16_stochastic_round",
    "schedule_free_.*": "weight_lr_power r",
    "galore_.*": "rank update_proj_gap scale proj_type",
}
"""The `optim_args` that Trainer passes on. It ignores the others."""
_TRAINER_GALORE = {"rank": 128, "update_proj_gap": 200, "scale": 0.25, "proj_type": "std"}
_GALORE_CLASS: dict[str, dict[str, Any]] = {
    "galore-adamw": {"betas": [0.9, 0.999], "eps": 1e-6, "weight_decay": 0.0},
    "galore-adamw-8bit": {"betas": [0.9, 0.999], "eps": 1e-8, "weight_decay": 0.01},
    "galore-adafactor": {"weight_decay": 0.0},
}
"""The defaults of galore-torch's classes, to which Trainer passes nothing but the lr."""
_Q_GALORE = "proj_quant proj_bits proj_group_size cos_threshold gamma_proj queue_size"
_ADAM_KEYS = ("adam_beta1", "adam_beta2", "adam_epsilon")
_BETA = Option("float", below=1)


def convert_optimizer(args: Arguments, draft: Draft) -> None:
    key = args.key("optim")
    optim = args.take_word(key, _SPELLINGS, args.tool.defaults["optim"])
    name = _name(args, draft, optim)
    known = draft.choose_optimizer(name, args, key)
    chosen, arguments = draft.axes["optimizer"], args.section("optim_args")
    lr = args.tool.defaults["learning_rate"]
    if draft.name_of("adapter") == "lora":
        lr = args.tool.defaults.get("lora_learning_rate", lr)
    draft.set_option("optimizer", "lr", args, "learning_rate", lr)
    if optim.startswith("galore_") and name in _GALORE_CLASS:
        chosen |= _GALORE_CLASS[name] | _TRAINER_GALORE
        args.drop(Harmless(f"Trainer does not pass it to {optim}"), "weight_decay", *_ADAM_KEYS)
    else:
        draft.set_option("optimizer", "weight_decay", *args.source("weight_decay"))
        _adam_options(args, draft, optim)
    if name == "sgd":
        chosen["momentum"] = 0.0
    elif chosen.get("target", "").endswith("Adafactor"):
        chosen |= {"scale_parameter": False, "relative_step": False}
    elif chosen.get("name", "").startswith("torchao"):
        chosen["block_size"] = 256
    elif "galore" in draft.name_of("optimizer"):
        _galore_options(args, draft, optim)
    passed = next((x.split() for each, x in _OPTIM_ARGS.items() if re.fullmatch(each, optim)), [])
    for option in arguments.names():
        if option in passed or name == "muon" or optim in _OF_AXOLOTL or not known:
            draft.set_option("optimizer", option, arguments, option)
        else:
            arguments.drop(Harmless(f"Trainer does not pass it to {optim}"), option)
    if name == "muon" or (optim.startswith("galore_") and name in _GALORE_CLASS):
        draft.decay_everything()
    _group_rates(args, draft)


def _name(args: Arguments, draft: Draft, optim: str) -> str | None:
    name = _OPTIMIZERS.get(optim.removesuffix("_layerwise"))
    if args.tool is AXOLOTL:
        if optim == "muon":
            draft.warn("optlab's Muon stands in for that of axolotl's contrib package.")
        return name or _OF_AXOLOTL.get(optim)
    custom = args.take("optimizer", TEXT) if args.tool is SWIFT else None
    if custom not in (None, "default", "muon", "galore", "lorap"):
        args.drop(f"optlab has no counterpart of {custom}", "optimizer")
    keys = [each for each in args.names() if each.startswith("galore_")]
    assumed = bool(keys) and not args.has("use_galore") and only_galore_keys(args, draft)
    if assumed and not optim.startswith("galore_"):
        draft.warn(
            "The suite uses GaLore for these keys, which ms-swift does only with use_galore."
        )
    if args.take("use_galore", FLAG) or assumed or custom == "galore":
        return _galore_name(args, optim, name)
    args.drop(Harmless("use_galore is not set"), *keys)
    # Both tools have Moonlight's Muon, whose updates are as large as AdamW's.
    return "muon" if args.take("use_muon", FLAG) or custom == "muon" else name


def finish_optimizer(args: Arguments, draft: Draft) -> None:
    """Called last, as these choices conflict with much else."""
    name, choice = draft.name_of("optimizer"), {"name": "in-backward"}
    if re.fullmatch(r"(paged-)?\w+-8bit", name) and not {"adapter", "layers"} & draft.axes.keys():
        # Trainer keeps 32-bit state for embeddings under bitsandbytes' 8-bit optimizers.
        draft.attempt("layers", {"name": "bnb-embedding"}, args, "")
    if "galore" not in name:
        return
    key = "galore_layerwise" if args.take("galore_layerwise", FLAG) else args.key("optim")
    if key == "galore_layerwise" or str(args.peek(key)).lower().endswith("layerwise"):
        # Its hooks free each gradient before Trainer would clip it.
        draft.train["clip"] = 0.0
        args.drop(Harmless("layerwise optimizers are never clipped"), "max_grad_norm")
        args.defaults.pop("max_grad_norm", None)
        draft.attempt("update", choice, args, key)
    key = "galore_optim_per_parameter"
    if args.take(key, FLAG):
        draft.attempt("update", choice, args, key)
        if name != "q-galore":
            draft.warn(
                f"With {key}, ms-swift doubles the projection gap and the schedule, and decays "
                "biases and norms. The suite keeps the values as written."
            )


def _galore_name(config: Config, optim: str, name: str | None) -> str:
    if config.take("galore_quantization", FLAG):
        return "q-galore"
    if name and name.startswith("galore"):
        return name
    if optim == "adafactor":
        return "galore-adafactor"
    if "adamw" not in optim:
        raise config.error("optim", f"GaLore works with AdamW or Adafactor, not with {optim}")
    return "galore-adamw-8bit" if "8bit" in optim else "galore-adamw"


def _adam_options(args: Arguments, draft: Draft, optim: str) -> None:
    chosen = draft.axes["optimizer"]
    if "name" in chosen:
        options = set(catalog.find("optimizer", chosen["name"]).options)
    else:
        options = {"betas", "eps"} if "adam" in optim else {"betas"} if "lion" in optim else set()
    args.drop(Harmless(f"Trainer does not pass it to {optim}"), *_ADAM_KEYS)
    if "betas" in options:
        chosen["betas"] = [args.take("adam_beta1", _BETA, 0.9), args.read("adam_beta2", _BETA)]
        if "eps" in options:
            draft.set_option("optimizer", "eps", args, "adam_epsilon", 1e-8)


def _group_rates(args: Arguments, draft: Draft) -> None:
    """LoRA+, and axolotl's lr for embeddings."""
    lora = draft.axes.get("adapter", {})
    if lora and (ratio := args.read("loraplus_lr_ratio", POSITIVE)):
        draft.set_group("lora_B", lr_scale=ratio)
    key = args.first("embedding_lr_scale", "embedding_lr")
    if not lora and (value := args.take(key, POSITIVE)):
        for role in ("embeddings", "head"):
            draft.set_group(role, weight_decay=0.0, **{key.removeprefix("embedding_"): value})
    args.drop("set it in the optimizer's param_groups", *[key] * bool(lora))


def _galore_options(args: Arguments, draft: Draft, optim: str) -> None:
    chosen, own = draft.axes["optimizer"], optim.startswith("galore_")
    quantized = _Q_GALORE.split()
    if chosen["name"] != "q-galore":
        why = Harmless("it only applies with galore_quantization")
        args.drop(why, *(f"galore_{x}" for x in quantized))
        quantized = []
    for option in (*_TRAINER_GALORE, *quantized):
        if not own or args.has(f"galore_{option}"):
            draft.set_option("optimizer", option, *args.source(f"galore_{option}"))
    if optim.startswith("paged") and chosen["name"] != "galore-adamw":
        chosen["is_paged"] = True
    patterns = list(map(_pattern, module_names(args, "galore_targets") or []))
    if draft.stands_in and not all(map(_fits_stand_in, patterns)):
        why_not = "they are your model's modules; name them in target_modules with it"
        args.drop(why_not, args.key("galore_targets"))
    elif patterns:
        chosen["target_modules"] = patterns
    if args.take("galore_with_embedding", FLAG):
        args.drop("name the embedding in target_modules", "galore_with_embedding")


def _pattern(target: str) -> str:
    """Both tools look for a word anywhere in a module's name. Ours match whole parts of it."""
    if target == "all":
        return "all-linear"
    whole = target.endswith("_proj") or target in ("all-linear", "all_linear")
    return target if whole or not re.fullmatch(r"[\w.]+", target) else f".*{target}.*"


def _fits_stand_in(pattern: str) -> bool:
    return pattern.startswith("all") or pattern.strip(".*") in STAND_IN_MODULES
