"""The lines of Python that set a technique up in a user's own code, for `optlab recommend`.

A technique's `recipe` adds its lines to a Recipe. Without one, its axis's default reads them from
its traits and options. The lines use torch, `optlab.optim` and `optlab.nn` alone, and can name
`model`, `loss_fn`, `device` and `seed`.
"""

import glob
import keyword
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from optlab.catalog.option import Options
from optlab.catalog.traits import Trait


class Code(str):
    """An argument that is written as it is. Everything else is quoted."""

    def __repr__(self) -> str:
        return str(self)


def call(function: str, *arguments: Any, options: Options | None = None) -> str:
    """The text of a call. Strings and keys may be a user's."""
    parts, odd = [repr(argument) for argument in arguments], {}
    for key, value in (options or {}).items():
        value = tuple(value) if isinstance(value, list) else value
        if key.isascii() and key.isidentifier() and not keyword.iskeyword(key):
            parts.append(f"{key}={value!r}")
        else:
            odd[key] = value
    parts += [f"**{odd!r}"] * bool(odd)
    line = f"{function}({', '.join(parts)})"
    if len(line) <= 72:
        return line
    inner = (f"{part},".replace("\n", "\n    ") for part in parts)
    return "\n    ".join([f"{function}(", *inner]) + "\n)"


MODEL = Code("model")


@dataclass(kw_only=True)
class Recipe:
    """What a cell's techniques ask of a training loop. They fill it in the trial's build order."""

    cell: dict[str, Options]
    """Each axis's options, for a technique that depends on another."""
    traits: frozenset[Trait]
    """The traits of the whole cell."""
    trains: bool
    accumulation: int
    warmup_steps: int
    steps: int = 0
    blocks: tuple[str, ...] = ()
    """The modules that the trial checkpointed, where the user's workload may have named them."""
    name: str = ""
    """The technique whose turn it is."""
    setup: list[str] = field(default_factory=list)
    contexts: list[str] = field(default_factory=list)
    """Entered around the forward pass. Here and in `before_step`, the model is `self.model`."""
    before_step: list[str] = field(default_factory=list)
    dtype: str = "float32"
    """The dtype of a batch's floating tensors."""
    autocast: str | None = None
    grad_scaler: str | None = None
    wrappers: list[Callable[[Code, Code], str]] = field(default_factory=list)
    """From the innermost. Each writes a call, given the groups and the optimizer's maker."""
    wrapper_steps: bool = False
    """The outermost wrapper has its own `backward`, `clip_grad_norm` and `step_skipped`."""
    optimizer_options: dict[str, Any] = field(default_factory=dict)


Writer = Callable[[Recipe, dict[str, Any]], None]
"""Takes the recipe and the technique's options, the fixed ones among them."""


def precision(recipe: Recipe, options: dict[str, Any], tf32: bool = False) -> None:
    """Takes `weights` and `autocast` out of the options."""
    recipe.dtype, recipe.autocast = options.pop("weights", "float32"), options.pop("autocast", None)
    # A model that is about to shrink may only fit the device afterwards.
    shrinks = recipe.traits & {Trait.PACKS_WEIGHTS, Trait.CASTS_FROZEN}
    move = "" if shrinks and Trait.FP8_LINEARS not in recipe.traits else ".to(device)"
    recipe.setup += [
        call("torch.set_float32_matmul_precision", "high" if tf32 else "highest"),
        f"torch.backends.cudnn.allow_tf32 = {tf32}",
        f"optlab.nn.cast_weights(model, torch.{recipe.dtype}){move}",
    ]
    if recipe.autocast:
        recipe.contexts.append(f"torch.autocast(self.device.type, torch.{recipe.autocast})")
    if Trait.SCALES_LOSS in recipe.traits and Trait.HALF_WEIGHTS not in recipe.traits:
        recipe.grad_scaler = call("torch.amp.GradScaler", Code("device.type"), options=options)


def tf32(recipe: Recipe, options: dict[str, Any]) -> None:
    precision(recipe, options, tf32=True)


def wrapped_precision(wrapper: str) -> Writer:
    """Half-precision weights under one of the optimizer wrappers of `optlab.optim`."""

    def write(recipe: Recipe, options: dict[str, Any]) -> None:
        precision(recipe, options)
        more: dict[str, Any] = {"flatten": True} if options.pop("flatten", False) else {}
        if Trait.SCALES_LOSS in recipe.traits:
            scaling = options | {"accumulation": recipe.accumulation}
            more["scaler"] = Code(call("optlab.optim.DynamicLossScaler", options=scaling))
        else:  # On a GPU the check would wait in every step.
            more["check_finite"] = Code('device.type == "cpu"')
        recipe.wrappers.append(lambda *args: call(f"optlab.optim.{wrapper}", *args, options=more))
        recipe.wrapper_steps = True

    return write


def _selected(recipe: Recipe, options: dict[str, Any], spared: Any = ()) -> dict[str, Any]:
    """The options with `head` turned into a pattern: the output layer stays plain by default."""
    exclude = [*options.pop("exclude", ()), *spared]
    if options.pop("head", False) or "include" in options:
        return options | ({"exclude": exclude} if exclude else {})
    recipe.setup.append('heads = [f"^{name}" for name in optlab.nn.find_heads(model)]')
    own = f"{exclude!r} + " if exclude else ""
    return options | {"exclude": Code(own + "heads")}


def fp8(recipe: Recipe, options: dict[str, Any]) -> None:
    precision(recipe, options)
    arguments = _selected(recipe, options)
    recipe.setup.append(call("optlab.nn.convert_fp8", MODEL, options=arguments))
    recipe.contexts.append("optlab.nn.fp8_autocast(self.model)")


def int8_matmuls(recipe: Recipe, options: dict[str, Any]) -> None:
    precision(recipe, options)
    arguments = _selected(recipe, options)
    recipe.setup.append(call("optlab.nn.convert_int8_matmuls", MODEL, options=arguments))


def linears(recipe: Recipe, options: dict[str, Any]) -> None:
    frozen = Trait.FREEZES_WEIGHTS in recipe.traits or options.get("trainable") is False
    spared = recipe.cell["adapter"].get("modules_to_save", ()) if frozen else ()
    packs = Trait.PACKS_WEIGHTS in recipe.traits
    arguments = _selected(recipe, options, spared) | ({"device": Code("device")} if packs else {})
    recipe.setup.append(call("optlab.nn.replace_linear", MODEL, recipe.name, options=arguments))
    if packs and Trait.CASTS_FROZEN not in recipe.traits:
        recipe.setup.append("model.to(device)")


def int8(recipe: Recipe, options: dict[str, Any]) -> None:
    if Trait.ADAPTER in recipe.traits or not recipe.trains:
        options.setdefault("trainable", False)
    linears(recipe, options)


def qat(recipe: Recipe, options: dict[str, Any]) -> None:
    linears(recipe, options | {"group_size": options["group_size"] or None})
    if options["start_step"] and recipe.trains:
        recipe.before_step.append("optlab.nn.set_qat_step(self.model, self.steps)")
    elif options["start_step"]:
        recipe.setup.append(call("optlab.nn.set_qat_step", MODEL, options["start_step"]))


def embeddings(recipe: Recipe, options: dict[str, Any]) -> None:
    recipe.setup.append(call("optlab.nn.replace_embedding", MODEL, recipe.name, options=options))


def lora(recipe: Recipe, options: dict[str, Any]) -> None:
    casts = options.pop("cast_frozen")
    if casts or Trait.FREEZES_WEIGHTS in recipe.traits or "threshold" in recipe.cell["layers"]:
        recipe.setup.append("optlab.nn.prepare_kbit(model, input_grads=False)")
    recipe.setup.append(call("optlab.nn.add_lora", MODEL, options=options))
    if casts and recipe.autocast:
        recipe.setup.append(f"optlab.nn.cast_trainable(model, torch.{recipe.autocast}).to(device)")
        recipe.dtype = recipe.autocast


def checkpointing(recipe: Recipe, options: dict[str, Any]) -> None:
    if recipe.blocks and "blocks" not in options:
        options.pop("every", None)  # It has thinned them out already.
        options["blocks"] = [f"^{glob.escape(name)}" for name in recipe.blocks]
    recipe.setup.append(call("optlab.nn.checkpoint_blocks", MODEL, options=options))


def compiled(recipe: Recipe, options: dict[str, Any]) -> None:
    keys = ("backend", "mode", "fullgraph", "dynamic", "options")
    chosen = {key: options[key] for key in keys if options.get(key, "default") != "default"}
    recipe.setup.append("loss_fn = " + call("torch.compile", Code("loss_fn"), options=chosen))


def in_backward(recipe: Recipe, options: dict[str, Any]) -> None:
    recipe.wrappers.append(lambda *args: call("optlab.optim.InBackward", *args))
    recipe.wrapper_steps = False


def seeded_optimizer(recipe: Recipe, options: dict[str, Any]) -> None:
    """An optimizer that takes its random draws from the trial's seed."""
    recipe.optimizer_options.setdefault("seed", Code("seed"))


BY_TRAIT: dict[Trait, Writer] = {
    Trait.FP8_LINEARS: fp8,
    Trait.REPLACES_LINEARS: linears,
    Trait.FULL_EMBEDDING_STATE: embeddings,
    Trait.RECOMPUTES: checkpointing,
    Trait.COMPILED: compiled,
    Trait.RELEASES_GRADIENTS: in_backward,
}
"""The recipes of techniques that name none."""
