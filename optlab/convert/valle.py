"""The trainer YAML of the e-c-k-e-r/vall-e family of projects."""

from optlab.catalog.option import Option, as_switch, canonical
from optlab.convert import deepspeed
from optlab.convert.config import AMOUNT, COUNT, FLAG, TEXT, WHOLE, Config
from optlab.convert.draft import Draft
from optlab.convert.unread import Harmless

KEYS = frozenset(
    {"hyperparameters", "trainer", "evaluation", "models", "optimizations", "bitsandbytes"}
)
_OPTIMIZERS = ("adam", "adamw", "sgd", "adagrad", "prodigy", "adafactor", "muon")
_SWAPPABLE = _OPTIMIZERS[:4]
_DTYPES = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16", "half": "fp16"}
_DTYPES |= {short: short for short in _DTYPES.values()}
_SIZES = {"dim": "width", "heads": "heads", "layers": "depth", "len": "context", "tokens": "vocab"}
_EARLY = {"iterations": 100_000, "gradient_clipping": 100, "strict_loading": True}
_LATE = {"iterations": 1_000_000, "gradient_clipping": 1.0, "strict_loading": False}
"""The defaults that changed between July and November 2024."""
_ADAMW = {"betas": [0.9, 0.96], "eps": 1e-7, "weight_decay": 0.01}
_HEAD_WIDTH = 64
_MOST_HEADS = 1024


def convert(config: Config, draft: Draft) -> None:
    hyper, trainer = config.section("hyperparameters"), config.section("trainer")
    evaluation = config.section("evaluation")
    early = _is_early(config, draft)
    defaults = _EARLY if early else _LATE
    for setting, section, key, option, default in (
        ("steps", trainer, "iterations", COUNT, defaults["iterations"]),
        ("batch_size", hyper, "batch_size", COUNT, 8),
        ("accumulation", hyper, "gradient_accumulation_steps", COUNT, 32),
        ("clip", hyper, "gradient_clipping", AMOUNT, defaults["gradient_clipping"]),
        ("eval_batch_size", evaluation, "batch_size", COUNT, 64),
        ("eval_every", evaluation, "frequency", WHOLE, 250),
        ("eval_samples", evaluation, "size", COUNT, 64),
        ("save_every", trainer, "save_frequency", WHOLE, 100),
        ("save_on_oom", trainer, "save_on_oom", FLAG, None),
        ("save_on_interrupt", trainer, "save_on_quit", FLAG, None),
        ("init_strict", trainer, "strict_loading", FLAG, defaults["strict_loading"]),
        ("workers", config.section("dataset"), "workers", WHOLE, None),
    ):
        draft.set_train(setting, section, key, option, default)
    convert_workload(config, draft)
    _loading(trainer, draft)
    # Older versions named this section `bitsandbytes`.
    switches = config.section(config.first("bitsandbytes", "optimizations"))
    if config.has("bitsandbytes") and config.has("optimizations"):
        switches, older = config.section("optimizations"), switches
        if older.take("enabled", FLAG) and not switches.has("bitsandbytes"):
            _merge(older, switches)
        older.drop_rest(Harmless("the optimizations section takes its place"))
    _engine(trainer, draft, early)
    library = _library(switches)
    _optimizer(hyper, switches, library, draft)
    _precision(trainer, draft)
    _schedule(hyper, draft, early)
    draft.decay_everything()
    _layers(switches, library, draft)
    _speed_ups(trainer, switches, draft)


def _is_early(config: Config, draft: Draft) -> bool:
    """Whether the config has keys that the trainer had dropped by the time its defaults changed."""
    early = (
        config.at("models").has("_models")
        or config.at("trainer").has("zero_optimization_level")
        or (
            not config.has("optimizations")
            and (config.has("bitsandbytes") or config.at("hyperparameters").has("scheduler_type"))
        )
    )
    generation = "early 2024, as its keys suggest" if early else "August 2025"
    draft.notes.append(f"The suite assumes the defaults of VALL-E's trainer of {generation}.")
    return early


def _merge(older: Config, switches: Config) -> None:
    switches.value["bitsandbytes"] = True
    switches.take("bitsandbytes", FLAG)
    for name in ("injects", "linear", "embedding"):
        if older.has(name) and not switches.has(name):
            switches.value[name] = older.take(name, FLAG)


def _loading(trainer: Config, draft: Draft) -> None:
    """A trial resumes from optlab's own checkpoints, or starts from a file's weights."""
    if trainer.take("load_state_dict", FLAG):
        why = "its weights are your model's; name their file in train.init_from with that workload"
        trainer.drop(why, "load_state_dict")
    whole = "a trial resumes with its whole state; train.init_from takes only weights, at step 0"
    if trainer.take("load_states", FLAG) is False:
        trainer.drop(whole, "load_states")
    if trainer.take("restart_step_count", FLAG):
        trainer.drop(whole, "restart_step_count")


def _engine(trainer: Config, draft: Draft, early: bool) -> None:
    # Early versions keep these keys in the trainer's own section.
    section = trainer if trainer.has("zero_optimization_level") else trainer.section("deepspeed")
    stage = section.take("zero_optimization_level", Option("int", choices=(0, 1, 2, 3))) or 0
    compresses = section.take("use_compression_training", FLAG)
    default = "deepspeed" if stage or compresses else "local"
    if trainer.take("backend", Option("str", choices=("local", "deepspeed")), default) == "local":
        unused = ["zero_optimization_level"] * bool(stage) + ["use_compression_training"] * bool(
            compresses
        )
        section.drop(Harmless("it only applies with the deepspeed backend"), *unused)
        return
    # Until March 2025, the trainer asked DeepSpeed to offload all that it can.
    deepspeed.start_engine(draft, stage, ("none", "optimizer", "optimizer", "both")[stage * early])
    if compresses:
        draft.choose("layers", "qat-int8", activation_bits=0)
        draft.set_option("layers", "bits", section, "compression_bits", 8)
        if not early:
            draft.axes["layers"]["activation_bits"] = draft.axes["layers"]["bits"]


def _library(switches: Config) -> str | None:
    """The library that replaces torch's classes. bitsandbytes takes priority over D-Adaptation."""
    bitsandbytes = switches.take(switches.first("bitsandbytes", "enabled"), FLAG)
    dadaptation = switches.take("dadaptation", FLAG)
    if bitsandbytes and dadaptation:
        switches.drop(Harmless("the trainer ignores it when bitsandbytes is on"), "dadaptation")
    for key in ("injects", "replace"):
        if switches.take(key, FLAG):
            switches.drop(
                Harmless("optlab always swaps the built model's layers, and patches no class"), key
            )
    return "bitsandbytes" if bitsandbytes else "dadaptation" if dadaptation else None


def _optimizer(hyper: Config, switches: Config, library: str | None, draft: Draft) -> None:
    written = canonical(hyper.take("optimizer", TEXT, "AdamW")).removesuffix("torch")
    name = written if written in _OPTIMIZERS else None
    swaps = switches.take("optimizers", FLAG, bool(library)) and library
    own = hyper.take("torch_optimizer", FLAG) or draft.name_of("parallel") != "deepspeed"
    if swaps and not own:
        swaps = None
        switches.drop(Harmless("DeepSpeed builds the optimizer"), "optimizers")
    if name == "adam" and not own:
        name = "adamw"
    if swaps and written in _SWAPPABLE:
        name = f"{written}-8bit" if library == "bitsandbytes" else f"dadapt-{written}"
    elif swaps:
        unused = ["optimizers", *["dadaptation"] * (library == "dadaptation")]
        switches.drop(Harmless(f"{library} does not replace {written}"), *unused)
    draft.choose_optimizer(name, hyper, "optimizer")
    if name and name.startswith("dadapt"):
        if hyper.take("learning_rate", AMOUNT) != 1:
            hyper.drop("D-Adaptation finds its own step size, from an lr of 1", "learning_rate")
    elif name == "prodigy":
        draft.axes["optimizer"]["lr"] = 1.0
        draft.set_option("optimizer", "d_coef", hyper, "learning_rate", 3.25e-4)
    else:
        draft.set_option("optimizer", "lr", hyper, "learning_rate", 3.25e-4)
    draft.axes["optimizer"] |= _ADAMW if own and written == "adamw" else {"weight_decay": 0.0}
    if name in ("muon", "adafactor"):
        draft.warn(f"optlab's {name}, with its own defaults, stands in for the trainer's.")
    if name == "sgd":
        draft.axes["optimizer"]["momentum"] = 0.0
    params = hyper.section("optimizer_params")
    for key in params.names():
        draft.set_option("optimizer", key, params, key)


def _precision(trainer: Config, draft: Draft) -> None:
    written = trainer.take_word("weight_dtype", (), "float16").removeprefix("torch.")
    half, amp = _DTYPES.get(written), trainer.take("amp", FLAG)
    if half is None:
        trainer.drop(f"optlab trains no {written} weights, so fp32 stands in", "weight_dtype")
    if half in (None, "fp32"):
        trainer.drop(Harmless("it only applies with half precision"), *["amp"] * bool(amp))
    elif draft.name_of("parallel") == "deepspeed":
        deepspeed.set_half(draft, half, trainer.at("deepspeed"))
        trainer.drop(
            Harmless("DeepSpeed's own half precision takes its place"), *["amp"] * bool(amp)
        )
    elif amp:
        draft.choose("precision", f"{half}-mixed")
    elif half == "bf16":
        draft.choose("precision", "bf16-true")
    else:
        draft.choose("precision", "fp16-master")
        draft.warn(
            "Plain fp16 weights underflow in the optimizer, so fp16-master, which keeps fp32 "
            "copies, stands in for them."
        )


def _schedule(hyper: Config, draft: Draft, early: bool) -> None:
    key = hyper.first("scheduler_type", "scheduler")
    kind, name = canonical(str(hyper.peek(key) or "")), draft.name_of("optimizer")
    params, warmup = hyper.section("scheduler_params"), hyper.take("warmup_steps", WHOLE) or 0
    engine = draft.name_of("parallel") == "deepspeed" and not hyper.take("torch_scheduler", FLAG)
    hyper.take(key, TEXT)
    if not kind:
        hyper.drop(Harmless("no scheduler is named"), "warmup_steps", "scheduler_params")
    elif kind == "schedulefree" and name.removesuffix("-8bit") in ("adamw", "sgd"):
        # The trainer builds the optimizer anew, from its lr and warm-up alone.
        lr = draft.axes["optimizer"]["lr"]
        draft.choose(
            "optimizer", f"schedulefree-{name.removesuffix('-8bit')}", lr=lr, weight_decay=0.0
        )
        draft.train["schedule"]["warmup"] = warmup
    elif engine:
        deepspeed.set_scheduler(draft, hyper, key, params)
        if (warmup or not early) and not params.has("warmup_num_steps"):
            draft.train["schedule"]["warmup"] = warmup
            params.defaults.pop("hyperparameters.scheduler_params.warmup_num_steps", None)
    elif kind == "warmup":
        draft.train["schedule"]["warmup"] = warmup
    elif kind == "cosineannealing" and draft.has_length(params.take("T_max", COUNT) or 0):
        draft.train["schedule"] = {"name": "cosine", "warmup": 0}
        hyper.drop(Harmless("this scheduler has no warm-up"), "warmup_steps")
    else:
        why = Harmless("the local backend ignored it") if early else "a constant lr stands in"
        hyper.drop(why, key, "scheduler_params", "warmup_steps")


def _layers(switches: Config, library: str | None, draft: Draft) -> None:
    """A suite has one value of `layers`, so linears take priority over embeddings."""
    bitnet = switches.take("bitnet", FLAG)
    swaps = library == "bitsandbytes"
    linear = switches.take("linear", FLAG, bool(swaps or bitnet))
    embedding = switches.take("embedding", FLAG, swaps)
    if ((linear and (bitnet or swaps)) or (embedding and swaps)) and not any(
        as_switch(switches.peek(key)) for key in ("replace", "injects")
    ):
        draft.warn("The suite replaces the layers, which the trainer does with replace or injects.")
    if linear and bitnet:
        draft.attempt("layers", {"name": "bitnet"}, switches, "bitnet")
    elif linear and swaps:
        draft.attempt("layers", {"name": "int8"}, switches, "linear")
    elif bitnet:
        switches.drop(Harmless("linear is false, so no layer is replaced"), "bitnet")
    elif linear:
        switches.drop(Harmless("it only applies with bitsandbytes or bitnet"), "linear")
    if embedding and swaps:
        draft.attempt("layers", {"name": "bnb-embedding"}, switches, "embedding")
    elif embedding:
        switches.drop(Harmless("it only applies with bitsandbytes"), "embedding")


def _speed_ups(trainer: Config, switches: Config, draft: Draft) -> None:
    if switches.take("fp8", FLAG):
        before = draft.axes.pop("precision", None)
        if draft.attempt("precision", {"name": "fp8-te"}, switches, "fp8"):
            trainer.drop("fp8-te keeps fp32 weights, under bf16 autocast", "weight_dtype", "amp")
        elif before:
            draft.axes["precision"] = before
    if switches.take("unsloth", FLAG):
        draft.attempt("checkpointing", {"name": "offload"}, switches, "unsloth")
    key = trainer.first("activation_checkpointing", "gradient_checkpointing")
    if trainer.take(key, FLAG, True) and draft.name_of("checkpointing") == "none":
        draft.attempt("checkpointing", {"name": "recompute"}, trainer, key)
    if switches.take("tensorrt", FLAG):
        draft.attempt("compile", {"name": "tensorrt"}, switches, "tensorrt")
    if as_switch(switches.peek("compile")) is not None and switches.take("compile", FLAG):
        draft.attempt("compile", {"name": "inductor"}, switches, "compile")


def convert_workload(config: Config, draft: Draft) -> None:
    _data(config.section("dataset"), draft)
    models = (
        config.at("models", "_models")
        if config.at("models").has("_models")
        else config.at("models")
    )
    if isinstance(models.value, list) and models.value:
        for index in range(1, len(models.value)):
            models.outcomes[(*models.path, index)] = "a trial trains one model, the first"
        models = models.at(0)
    sizes = models.at("size") if isinstance(models.peek("size"), dict) else models
    for key, option in _SIZES.items():
        section = models if models.has(key) else sizes
        if value := section.take(key, WHOLE):  # 0 leaves it to the data
            options = {option: value}
            if key == "dim":
                heads = range(min(max(1, value // _HEAD_WIDTH), _MOST_HEADS), 0, -1)
                options["heads"] = next(count for count in heads if value % count == 0)
            draft.attempt_workload(options, section, key)
    models.drop_rest("it describes your model, for which a GPT stands in")


def _data(dataset: Config, draft: Draft) -> None:
    if dataset.take("use_hdf5", FLAG):
        path = draft.folder / dataset.take("hdf5_name", TEXT, "data.h5")
        if draft.attempt_workload({"data": str(path)}, dataset, "use_hdf5", "hdf5_name"):
            dataset.drop("optlab splits the HDF5 file's tokens itself", "training", "validation")
            return
    else:
        dataset.drop(Harmless("use_hdf5 is not set"), "hdf5_name")
    for key, option in (("training", "data"), ("validation", "val_data")):
        paths = dataset.take(key, Option("strings")) or []
        if len(paths) > 1:
            dataset.drop(f"workload.{option} is one file of text or tokens", key)
        elif paths and (option == "data" or "data" in draft.workload):
            draft.attempt_workload({option: str(draft.folder / paths[0])}, dataset, key)
        elif paths:
            dataset.drop("it goes with the training data, which is not carried over", key)
