"""fairseq's options: on a command line, in Hydra's sections, or in a flat file."""

import re
from typing import Any

from optlab.catalog.option import Option, comma_fault, read_bool
from optlab.convert.config import AMOUNT, ANY, COUNT, FLAG, TEXT, WHOLE, Config
from optlab.convert.draft import Draft
from optlab.convert.unread import Harmless

_SCALER = {
    "init_scale": ("fp16_init_scale", 128),
    "scale_window": ("fp16_scale_window", None),
    "tolerance": ("fp16_scale_tolerance", None),
    "threshold": ("threshold_loss_scale", None),
    "min_loss_scale": ("min_loss_scale", None),
}
_SECTIONS = ("common", "optimization", "dataset", "checkpoint", "distributed_training")
KEYS = frozenset(
    {key for key, _ in _SCALER.values()}
    | {"common", "optimization", "distributed_training", "criterion", "arch", "lr", "lr_scheduler"}
    | {"memory_efficient_fp16", "memory_efficient_bf16", "fp16_no_flatten_grads", "update_freq"}
    | {"clip_norm", "max_update", "max_tokens", "warmup_updates", "adam_betas"}
)
# fairseq's Adam uses decoupled weight decay, like AdamW.
_OPTIMIZERS = {"adam": "adamw", "sgd": "sgd", "adagrad": "adagrad"}
_SHAPES = {"fixed": "constant", "polynomial_decay": "linear", "cosine": "cosine"}
_SPLIT_NUMBER = r"(?<![\w.+-])(0,\d+|\d+,0\d+|\d+,\d+[eE][-+]?\d+)(?![\d.])"
"""Matches decimal commas. No list of rates, betas or counts looks like this."""
_SWITCHES = ("fp16", "bf16", "amp", "memory_efficient_fp16", "fp16_no_flatten_grads")


class _Options:
    """Finds an option by its name, whichever section holds it."""

    def __init__(self, config: Config) -> None:
        names = (*_SECTIONS, "optimizer", "lr_scheduler", "model")
        self.sections = [config, *(config.at(name) for name in names)]

    def __call__(self, *names: str) -> tuple[Config, str]:
        found = [(each, name) for name in names for each in self.sections if name in each.names()]
        with_value = [(each, name) for each, name in found if each.has(name)]
        return (with_value or found or [(self.sections[0], names[0])])[0]

    def take(self, name: str, option: Option, default: Any = None) -> Any:
        return self(name)[0].take(name, option, default)

    def drop(self, why: str, *names: str) -> None:
        for section in self.sections:
            section.drop(why, *names)

    def named(self, name: str) -> tuple[Config, str]:
        """Where a component's name is: under `_name` in Hydra's form."""
        config = self.sections[0]
        return (config.at(name), "_name") if isinstance(config.peek(name), dict) else (config, name)

    def of_first_epoch(self, name: str, option: Option, default: Any) -> Any:
        """`lr` and `update_freq` list a value for each epoch."""
        section, value = self(name)[0], self.take(name, ANY, default)
        try:
            values = [option.read(each) for each in _listed(value)]
        except ValueError as error:
            raise section.error(name, str(error)) from None
        if len(set(values)) > 1:
            section.drop("optlab keeps one value, the first, for the whole run", name)
        return values[0] if values else default


def convert(config: Config, draft: Draft) -> None:
    options = _Options(config)
    draft.set_train("batch_size", *options("batch_size", "max_sentences"), COUNT)
    if "batch_size" not in draft.train:
        draft.warn("The config gives no batch size in samples, so optlab's default applies.")
    options.drop("optlab's batches count samples; set train.batch_size", "max_tokens")
    draft.train["accumulation"] = options.of_first_epoch("update_freq", COUNT, 1)
    draft.set_train("clip", *options("clip_norm"), AMOUNT)
    for setting, name in (
        ("steps", "max_update"),
        ("eval_every", "validate_interval_updates"),
        ("save_every", "save_interval_updates"),
        ("workers", "num_workers"),
    ):
        if value := options.take(name, WHOLE):
            draft.train[setting] = value
    if epochs := options.take("max_epoch", WHOLE):
        if "steps" in draft.train:
            options.drop("the suite stops at max_update alone", "max_epoch")
        else:
            draft.train["epochs"] = epochs
    draft.set_seed(options("seed")[0])
    _optimizer(options, draft)
    _schedule(options, draft)
    _precision(options, draft)
    draft.set_ranks(*options("distributed_world_size"))
    draft.decay_everything()
    for name, key in (("offload", "offload_activations"), ("recompute", "checkpoint_activations")):
        if options.take(key, FLAG) and draft.name_of("checkpointing") == "none":
            draft.attempt("checkpointing", {"name": name}, *options(key))
    options.drop("optlab does not build fairseq's models and tasks", "arch", "task", "criterion")


def fix_switch_values(config: Config) -> None:
    """On a command line, a word after a switch is the data's path, and not its value."""
    for name in filter(config.has, _SWITCHES):
        try:
            read_bool(config.value[name])
        except ValueError:
            config.value[name] = True


def _listed(value: Any) -> list[Any]:
    if isinstance(value, str):
        if split := re.search(_SPLIT_NUMBER, value):
            raise ValueError(comma_fault(split[0]))
        return [part for part in value.strip("[]() ").split(",") if part.strip()]
    return value if isinstance(value, list) else [] if value is None else [value]


def _optimizer(options: _Options, draft: Draft) -> None:
    section, key = options.named("optimizer")
    written = section.take(key, TEXT)
    if written is None:
        draft.warn("The config names no optimizer, so adamw stands in for fairseq's adam.")
    name = _OPTIMIZERS.get((written or "adam").lower())
    draft.choose_optimizer(name, section, key)
    if lr := options.of_first_epoch(
        "lr", Option("float", above=0), 0.25 if written and name else None
    ):
        draft.axes["optimizer"]["lr"] = lr
    draft.set_option("optimizer", "weight_decay", *options("weight_decay"), 0.0)
    draft.set_option("optimizer", "momentum", *options("momentum"), 0.0)
    draft.set_option("optimizer", "eps", *options("adam_eps"))
    section, key = options("adam_betas")
    if section.has(key):
        try:
            section.value[key] = _listed(section.value[key])
        except ValueError as error:
            raise section.error(key, str(error)) from None
    draft.set_option("optimizer", "betas", section, key)


def _schedule(options: _Options, draft: Draft) -> None:
    section, key = options.named("lr_scheduler")
    kind = section.take_word(key, (*_SHAPES, "inverse_sqrt"), "fixed")
    warmup = options.take("warmup_updates", WHOLE, 4000 if kind == "inverse_sqrt" else 0)
    schedule = draft.train["schedule"] = {"name": _SHAPES.get(kind, "constant"), "warmup": warmup}
    if warmup and kind != "fixed":
        schedule["from_zero"] = True
    if options.take("warmup_init_lr", Option("float", minimum=None)) not in (None, 0, -1):
        options.drop("optlab's warm-up starts at zero", "warmup_init_lr")
    if kind not in _SHAPES:
        why = f"optlab has no {kind} schedule, so a constant one stands in after the warm-up"
        section.drop(why, key)
    elif kind != "fixed":
        lr = draft.axes["optimizer"].get("lr")
        name = "min_lr" if kind == "cosine" else "end_learning_rate"
        if lr and (floor := options.take(name, Option("float", maximum=lr))):
            schedule["min_ratio"] = float(f"{floor / lr:.12g}")
            if (
                warmup
                and kind == "cosine"
                and not options("warmup_init_lr")[0].has("warmup_init_lr")
            ):
                draft.warn("fairseq's warm-up starts at min_lr, and the suite's at zero.")
    if kind == "polynomial_decay":
        if options.take("power", AMOUNT, 1.0) != 1:
            options.drop("optlab's decay is linear, which is power 1", "power")
        total = options.take("total_num_update", COUNT)
        if total and not draft.has_length(total):
            options.drop("optlab's decay ends with the run", "total_num_update")


def _precision(options: _Options, draft: Draft) -> None:
    lean, fp16, lean_bf16, bf16, amp, apart = (
        options.take(name, FLAG)
        for name in (
            "memory_efficient_fp16",
            "fp16",
            "memory_efficient_bf16",
            "bf16",
            "amp",
            "fp16_no_flatten_grads",
        )
    )
    if (lean or fp16) and (bf16 or lean_bf16 or amp):
        section, key = options("fp16" if fp16 else "memory_efficient_fp16")
        raise section.error(key, "cannot be set together with bf16 or amp")
    if lean or fp16:
        draft.choose("precision", "fp16-lean" if lean else "fp16-master")
        for option, (name, default) in _SCALER.items():
            draft.set_option("precision", option, *options(name), default)
        if not lean:
            draft.axes["precision"]["flatten"] = not apart
        return
    options.drop(Harmless("it only applies with fp16"), *(name for name, _ in _SCALER.values()))
    if bf16 or lean_bf16:
        draft.choose("precision", "bf16-master")  # fairseq never flattens these masters
        if lean_bf16:
            why = "optlab has no lean bf16, so bf16-master, which keeps fp32 copies, stands in"
            options.drop(why, "memory_efficient_bf16")
    elif amp:
        draft.choose("precision", "fp16-mixed")
        # fairseq starts from fp16_init_scale, and takes amp_init_scale for the window.
        draft.set_option("precision", "init_scale", *options("fp16_init_scale"), 128)
        if options.take("amp_scale_window", COUNT):
            draft.set_option("precision", "growth_interval", *options("amp_init_scale"), 128)
        else:
            options.drop(Harmless("fairseq ignores it without amp_scale_window"), "amp_init_scale")
