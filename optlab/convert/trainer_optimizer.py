"""Trainer's `optim` and its options, and ms-swift's GaLore."""

import re
from typing import Any

from optlab import catalog
from optlab.catalog.option import Option
from optlab.convert.config import FLAG, Config
from optlab.convert.draft import STAND_IN_MODULES, Draft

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
_SPELLINGS = [name + end for name in _OPTIMIZERS for end in ("", "_layerwise")]
_TRAINER_GALORE = {"rank": 128, "update_proj_gap": 200, "scale": 0.25, "proj_type": "std"}
_SWIFT_GALORE = {"rank": 128, "update_proj_gap": 50, "scale": 1.0, "proj_type": "std"}
_Q_GALORE = {
    "proj_quant": False,
    "proj_bits": 4,
    "proj_group_size": 256,
    "cos_threshold": 0.4,
    "gamma_proj": 2,
    "queue_size": 5,
}
_BETA = Option("float", below=1)


def convert_optimizer(config: Config, draft: Draft, defaults: dict[str, Any]) -> None:
    # Trainer's own default is the fused AdamW since torch 2.8.
    optim = config.take_word("optim", _SPELLINGS, "adamw_torch_fused")
    own_galore = optim.startswith("galore_")
    galore_keys = [name for name in config.names() if name.startswith("galore_")]
    galore = config.take("use_galore", FLAG, bool(galore_keys)) or own_galore
    name = _OPTIMIZERS.get(optim.removesuffix("_layerwise"))
    if galore:
        name = _galore_name(config, optim, name)
    else:
        config.drop("use_galore is false", *galore_keys)
    draft.choose_optimizer(name, config, "optim")
    chosen, arguments = draft.axes["optimizer"], config.section("optim_args")
    draft.set_option("optimizer", "lr", config, "learning_rate", defaults["learning_rate"])
    draft.set_option("optimizer", "weight_decay", config, "weight_decay", defaults["weight_decay"])
    _adam_options(config, draft, defaults)
    if optim == "sgd":
        chosen["momentum"] = 0.0
    elif chosen.get("target", "").endswith("Adafactor"):
        chosen |= {"scale_parameter": False, "relative_step": False}
    elif chosen.get("name", "").startswith("torchao"):
        chosen["block_size"] = 256
    if galore:
        _galore_options(config, arguments, draft, _TRAINER_GALORE if own_galore else _SWIFT_GALORE)
        if optim.startswith("paged") and name != "galore-adamw":
            chosen["is_paged"] = True
    for key in arguments.names():
        draft.set_option("optimizer", key, arguments, key)


def step_per_parameter(config: Config, draft: Draft) -> None:
    """Choose in-backward updates. Called last, as they conflict with much else."""
    choice = {"name": "in-backward"}
    if "galore" not in draft.name_of("optimizer"):
        return
    if str(config.peek("optim")).lower().endswith("layerwise"):
        # Its hooks free each gradient before Trainer would clip it.
        clip, draft.train["clip"] = draft.train.get("clip"), 0.0
        config.drop("Trainer's layerwise optimizers are never clipped", "max_grad_norm")
        config.defaults.pop("max_grad_norm", None)
        if not draft.attempt("update", choice, config, "optim"):
            draft.train["clip"] = clip
            config.take("max_grad_norm", Option("float"))
    key = "galore_optim_per_parameter"
    if config.take(key, FLAG):
        draft.attempt("update", choice, config, key)
        draft.notes.append(
            f"With {key}, ms-swift doubles the projection gap and the schedule by mistake. "
            "The suite keeps them as written, which gives one optimizer's updates."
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


def _adam_options(config: Config, draft: Draft, defaults: dict[str, Any]) -> None:
    chosen = draft.axes["optimizer"]
    options = catalog.find("optimizer", chosen["name"]).options if "name" in chosen else {}
    if "betas" not in options:
        why = f"Trainer does not pass it to {config.peek('optim')}"
        config.drop(why, "adam_beta1", "adam_beta2", "adam_epsilon")
        return
    chosen["betas"] = [
        config.take("adam_beta1", _BETA, 0.9),
        config.take("adam_beta2", _BETA, defaults["adam_beta2"]),
    ]
    draft.set_option("optimizer", "eps", config, "adam_epsilon", 1e-8)


def _galore_options(
    config: Config, arguments: Config, draft: Draft, defaults: dict[str, Any]
) -> None:
    for option, default in defaults.items():
        if arguments.has(option):
            config.drop("optim_args overrides it", f"galore_{option}")
        else:
            draft.set_option("optimizer", option, config, f"galore_{option}", default)
    if draft.name_of("optimizer") == "q-galore":
        for option, default in _Q_GALORE.items():
            draft.set_option("optimizer", option, config, f"galore_{option}", default)
    else:
        config.drop("it only applies with galore_quantization", *(f"galore_{x}" for x in _Q_GALORE))
    key = config.first("galore_target_modules", "optim_target_modules")
    written = config.take(key, Option("strings")) or []
    targets = [part.strip() for each in written for part in each.split(",") if part.strip()]
    patterns = list(map(_pattern, targets))
    if draft.stands_in and not all(map(_fits_stand_in, patterns)):
        config.drop("they are your model's modules; name them in target_modules with it", key)
    elif patterns:
        draft.axes["optimizer"]["target_modules"] = patterns
    if config.take("galore_with_embedding", FLAG):
        config.drop("name the embedding in target_modules", "galore_with_embedding")


def _pattern(target: str) -> str:
    """Both tools look for a word anywhere in a module's name. Ours match whole parts of it."""
    whole = target.endswith("_proj") or target in ("all-linear", "all_linear")
    return target if whole or not re.fullmatch(r"[\w.]+", target) else f".*{target}.*"


def _fits_stand_in(pattern: str) -> bool:
    return pattern.startswith("all") or pattern.strip(".*") in STAND_IN_MODULES
