"""Converting DeepSpeed's JSON config."""

from typing import Any

from optlab.catalog.option import Option, as_switch, canonical
from optlab.catalog.parallel import OFFLOADS, SCHEDULERS, ZERO_OPTIONS
from optlab.config.ds_config import OLD_OFFLOADS, dtype_of, is_auto
from optlab.convert.compression import convert_compression
from optlab.convert.config import AMOUNT, COUNT, FLAG, POSITIVE, SHARE, TEXT, WHOLE, Config
from optlab.convert.draft import Draft
from optlab.convert.unread import Harmless

KEYS = frozenset(
    {
        "zero_optimization",
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_clipping",
        "compression_training",
        "steps_per_print",
        "zero_allow_untested_optimizer",
        "torch_autocast",
    }
)
_OPTIMIZERS = {name: name for name in ("adam", "adamw", "adagrad", "sgd", "muon")} | {
    name.lower(): f"torch.optim:{name}"
    for name in ("Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop")
}
_OPTIMIZERS["lion"] = "lion"
_DEFAULTS: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": 0.0},
    "adagrad": {"lr": 0.01},
    "lion": {"betas": [0.9, 0.999]},
    "muon": {"lr": 0.02, "momentum": 0.95, "betas": [0.9, 0.95], "eps": 1e-10},
    "torch.optim:Adadelta": {"lr": 1.0},
    "torch.optim:Adamax": {"lr": 0.002},
    "torch.optim:NAdam": {"lr": 0.002},
    "torch.optim:RMSprop": {"lr": 0.01},
}
"""Beside an lr of 0.001 and no weight decay."""
_SHAPES = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_TRAINER = {"batch_size": 8, "lr": 5e-5, "betas": [0.9, 0.999], "eps": 1e-8}
"""Trainer's defaults, which "auto" takes when no training arguments are given."""


def convert(config: Config, draft: Draft) -> None:
    if _has_auto(config.value):
        draft.warn(
            'Values that are "auto" take the defaults of Hugging Face\'s Trainer. Convert the '
            "training arguments that name this file to get your own."
        )
    draft.train["batch_size"] = _TRAINER["batch_size"]
    draft.set_train("clip", config, "gradient_clipping", AMOUNT, 1.0)
    draft.choose("optimizer", "adamw", lr=_TRAINER["lr"], weight_decay=0.0)
    if not config.has("optimizer"):
        draft.warn("The config names no optimizer, so Trainer's default adamw stands in.")
    apply(config, draft)


def apply(config: Config, draft: Draft) -> None:
    """Apply the config to the draft. "auto" keeps the draft's values."""
    zero = config.peek("zero_optimization")
    if as_switch(zero) is not None:  # the oldest spelling of stage 1
        start_engine(draft, int(config.take("zero_optimization", FLAG)))
    else:
        _zero(config.section("zero_optimization"), draft)
    _batches(config, draft)
    if "gradient_clipping" in config.names():
        draft.set_train("clip", config, "gradient_clipping", AMOUNT, draft.train.get("clip"))
    if config.has("optimizer"):
        _optimizer(config.section("optimizer"), draft)
        draft.decay_everything()  # DeepSpeed is handed one flat list of parameters.
    scheduler = config.section("scheduler")
    set_scheduler(draft, scheduler, "type", scheduler.section("params"))
    _precision(config, draft)
    convert_compression(config.section("compression_training"), draft)
    for key in ("zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"):
        config.drop(Harmless("optlab sets it, so that any optimizer runs"), key)
    config.drop(
        Harmless(
            "it only tunes checkpoints that the model's code asks for; use checkpointing: recompute"
        ),
        "activation_checkpointing",
    )


def start_engine(draft: Draft, stage: int, offload: str = "none") -> None:
    draft.choose("parallel", "deepspeed", ranks=1, stage=stage)
    if offload != "none":
        draft.axes["parallel"]["offload"] = offload


def set_half(draft: Draft, half: str, fp16: Config) -> None:
    """Half precision as the engine does it: half weights, and an fp32 master copy."""
    draft.choose("precision", f"{half}-master")
    if half == "bf16":
        return
    power = fp16.take("initial_scale_power", Option("int", maximum=64), 16)
    draft.axes["precision"]["init_scale"] = 2**power
    draft.set_option("precision", "scale_window", fp16, "loss_scale_window", 1000)
    draft.set_option("precision", "min_loss_scale", fp16, "min_loss_scale", 1)
    if fp16.take("loss_scale", AMOUNT):
        fp16.drop("optlab's loss scale is always dynamic", "loss_scale")
    if (overflows := fp16.take("hysteresis", WHOLE)) is None:
        draft.warn(
            "DeepSpeed lowers the loss scale at the second overflow, and optlab at the first."
        )
    elif overflows != 1:
        fp16.drop("optlab lowers the scale at the first overflow", "hysteresis")
    fp16.take("auto_cast", FLAG)  # inputs always arrive in the weights' dtype
    draft.notes.append(
        "DeepSpeed needs fp16 instructions. On a CPU without them, add matrix.parallel=single."
    )


def set_scheduler(draft: Draft, config: Config, key: str, params: Config) -> None:
    """Give the engine its own scheduler, and `train.schedule` the nearest shape."""
    if (written := config.take(key, TEXT)) is None:
        return
    kind = next((each for each in SCHEDULERS if canonical(each) == canonical(written)), None)
    engine = draft.name_of("parallel") == "deepspeed"
    if kind is None or not (engine or kind in _SHAPES):
        shape = draft.train["schedule"]["name"]
        config.drop(f"optlab has no {written} schedule here, so a {shape} one stands in", key)
        params.drop_rest(f"it belongs to {written}")
        return
    given: dict[str, Any] = {}
    if kind in _SHAPES:
        auto = params.at("warmup_num_steps").value == "auto"
        default = draft.train["schedule"].get("warmup", 0) if auto else 1000
        warmup = params.take("warmup_num_steps", WHOLE, default)
        schedule = draft.train["schedule"] = {"name": _SHAPES[kind], "warmup": warmup}
        optimizer = draft.axes["optimizer"]
        if kind == "WarmupCosineLR":
            schedule["min_ratio"] = given["cos_min_ratio"] = params.take(
                "cos_min_ratio", SHARE, 1e-4
            )
        else:
            # WarmupDecayLR peaks at 0.001 unless told otherwise, whatever the optimizer's lr.
            ignores_lr = kind == "WarmupDecayLR" and "warmup_max_lr" not in params.names()
            peak = params.take(
                "warmup_max_lr",
                Option("float", above=0),
                1e-3 if ignores_lr else optimizer.get("lr"),
            )
            if peak != optimizer.get("lr"):
                draft.notes.append(f"{kind} overrides the optimizer's lr, and peaks at {peak:g}.")
                optimizer["lr"] = peak
            if kind == "WarmupDecayLR" or "warmup_max_lr" in params.names():  # one lr for all
                optimizer.pop("adamw_lr", None)
                for group in optimizer.get("param_groups", {}).values():
                    group.pop("lr", None)
                    group.pop("lr_scale", None)
            if floor := params.take("warmup_min_lr", AMOUNT, 0):
                given["warmup_min_lr"] = floor
        total = params.take("total_num_steps", COUNT)
        if total and not draft.has_length(total):
            given["total_num_steps"] = total
    if params.has("warmup_type"):
        given["warmup_type"] = params.take_word("warmup_type", ())
    read = {key[-1] for key in params.outcomes if key[:-1] == params.path}
    given |= {n: params.take_loose(n) for n in params.names() if n not in read and params.has(n)}
    if engine:
        draft.axes["parallel"]["scheduler"] = {"type": kind} | ({"params": given} if given else {})
    else:
        params.drop("it needs DeepSpeed's own scheduler", *given.keys() - {"cos_min_ratio"})
        draft.warn(f"{kind} becomes a {_SHAPES[kind]} schedule with a linear warm-up.")


def _zero(zero: Config, draft: Draft) -> None:
    stage = zero.take("stage", Option("int", choices=(0, 1, 2, 3)), 0)
    offloaded = []
    for (key, oldest), least in zip(OLD_OFFLOADS.items(), (1, 3), strict=True):
        section = zero.section(key)
        device = "cpu" if zero.take(oldest, FLAG) else _device(section)
        if device == "cpu" and stage >= least:
            offloaded.append(key)
        elif device == "cpu":
            zero.drop(Harmless(f"DeepSpeed ignores it at stage {stage}"), key, oldest)
        elif device != "none":
            zero.drop(f"optlab offloads only to host memory, not to {device}", key)
        section.drop(
            Harmless("optlab pins offloaded memory wherever there is an accelerator"), "pin_memory"
        )
    start_engine(draft, stage, next(k for k, keys in OFFLOADS.items() if list(keys) == offloaded))
    for name in filter(zero.has, ZERO_OPTIONS):
        draft.set_option("parallel", name, zero, name)
    zero.drop(
        Harmless(
            "the suite has no option for it; keep it in a file that the option ds_config names"
        ),
        *(
            n
            for n in zero.names()
            if zero.has(n) and n.startswith(("stage3_", "zero_", "allgather_p"))
        ),
    )
    zero.drop(
        "it rounds what the ranks exchange; keep it in a file that the option ds_config names",
        *(n for n in zero.names() if n.startswith("zero_quantized") and as_switch(zero.peek(n))),
    )


def _device(section: Config) -> str:
    if as_switch(section.peek("device")) is False:
        section.take("device", FLAG)
        return "none"
    return section.take_word("device", ()) or "none"


def _batches(config: Config, draft: Draft) -> None:
    """DeepSpeed's total is the product of the micro-batch, the accumulation and the ranks."""
    train, engine = draft.train, draft.axes["parallel"]
    keys = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    total, micro, accumulation = (config.take(key, COUNT) for key in keys)
    if total and total % ((micro or 1) * (accumulation or 1)):
        raise config.error(keys[0], f"{total} is not a multiple of {keys[1]} times {keys[2]}")
    if total and micro and accumulation:
        engine["ranks"] = total // (micro * accumulation)
    elif total:
        micro = micro or total // (accumulation or 1)
        accumulation = total // micro
    train["batch_size"] = micro or config.take(keys[1], COUNT, train["batch_size"])
    train["accumulation"] = accumulation or config.take(
        keys[2], COUNT, train.get("accumulation", 1)
    )
    for key in keys:  # one that is auto follows from the others
        if config.at(key).value == "auto":
            config.outcomes[(*config.path, key)] = None


def _optimizer(section: Config, draft: Draft) -> None:
    params, before = section.section("params"), _TRAINER | draft.axes["optimizer"]
    name = _OPTIMIZERS.get(canonical(section.take("type", TEXT, "AdamW")))
    if name == "adam" and params.take("adam_w_mode", FLAG, True):
        name = "adamw"
    draft.choose_optimizer(name, section, "type")
    params.drop(
        Harmless("optlab runs torch's optimizers, not DeepSpeed's compiled ones"), "torch_adam"
    )
    own = {"lr": 1e-3, "weight_decay": 0.0} | _DEFAULTS.get(name or "", {})
    for key in dict.fromkeys([*own, *params.names()]):
        if key not in ("adam_w_mode", "torch_adam"):
            auto = params.at(key).value == "auto"
            draft.set_option("optimizer", key, params, key, (before if auto else own).get(key))
    if name == "muon":
        chosen = draft.axes["optimizer"]
        shared = chosen["lr"] if "lr" in params.names() else 3e-4
        chosen["adamw_lr"] = params.take("adam_lr", POSITIVE) or shared
        chosen["lr"] = params.take("muon_lr", POSITIVE) or chosen["lr"]
        chosen["adjust_lr_fn"] = "original"
        params.drop(Harmless("both methods compute the same iteration"), "ns_method")


def _precision(config: Config, draft: Draft) -> None:
    sections = {
        "fp16": config.section("fp16"),
        "bf16": config.section(config.first("bf16", "bfloat16")),
    }
    enabled = []
    for half, section in sections.items():
        auto = section.at("enabled").value == "auto"
        if section.take("enabled", FLAG, auto and draft.name_of("precision").startswith(half)):
            enabled.append(half)
    if len(enabled) == 2:
        raise config.error("fp16", "fp16 and bf16 are both enabled, which DeepSpeed refuses too")
    autocast = config.section("torch_autocast")
    if enabled:
        set_half(draft, enabled[0], sections["fp16"])
    elif autocast.take("enabled", FLAG):
        dtype = dtype_of(autocast.take("dtype", TEXT, "float16"))
        draft.axes.pop("precision", None)
        if name := {"bfloat16": "bf16-mixed", "float16": "fp16-mixed"}.get(dtype):
            draft.attempt("precision", {"name": name}, config, "torch_autocast")
        else:
            autocast.drop("optlab's autocast is to bf16 or fp16, so fp32 stands in", "dtype")
    elif draft.name_of("precision").endswith("-mixed"):
        set_half(draft, draft.name_of("precision")[:4], sections["fp16"])
    for half, section in (*sections.items(), ("autocast", autocast)):
        if half not in enabled and not as_switch(section.peek("enabled")):
            section.drop_rest(Harmless(f"{half} is not enabled"))


def _has_auto(value: Any) -> bool:
    return any(map(_has_auto, value.values())) if isinstance(value, dict) else is_auto(value)
