"""Python that sets a cell up in the user's own code, from the recipes of its techniques."""

import json
import re
import textwrap
from collections.abc import Iterator
from typing import Any

from optlab import catalog
from optlab.catalog import Technique
from optlab.catalog import recipe as recipes
from optlab.catalog.compilers import asks_for_cuda_graphs
from optlab.catalog.recipe import MODEL, Code, Recipe, Writer, call
from optlab.catalog.traits import Trait
from optlab.errors import InputError
from optlab.schema.trial import Cell, Choice

_BUILD_ORDER = ("precision", "layers", "adapter", "checkpointing", "compile", "update", "parallel")
_DOCSTRING = '''\
"""Hand it a new model, and `loss_fn(model, batch)`, which returns the batch's mean loss.

Batches belong on the device, with their floating tensors in `dtype`.
"""
'''


def snippet(cell: Cell) -> str:
    """A class `Trainer`. A technique that has no recipe is named at the top, as left to do."""
    try:
        recipe, left_out = _recipe(cell)
    except InputError as error:
        return _comment(f"There is no code for {cell.label!r}: {str(error)!r}") + "\n"
    train = cell.train
    head = [_comment(f"Sets up {cell.label!r}."), *left_out, "import contextlib"]
    methods = [_init(cell, recipe), _loss(recipe)]
    if recipe.trains:
        methods.append(_step(cell, recipe))
    methods.append(_evaluating(cell, recipe))
    body = "\n\n".join(_block(header, lines) for header, *lines in map(list, methods))
    head += [f"import {module}" for module in ("pkgutil", "runpy") if f" {module}." in body]
    head += ["", "import torch", "", "import optlab"]
    head += ["from optlab.optim import lr_factor"] * ("lr_factor(" in body)
    head += ["", f"BATCH_SIZE = {train.batch_size}"]
    if recipe.trains:
        head += [f"STEPS = {train.steps}", f"ACCUMULATION = {train.accumulation}"]
    trainer = _block("class Trainer:", [_DOCSTRING, f"dtype = torch.{recipe.dtype}\n", body])
    return "\n".join(head) + f"\n\n\n{trainer}\n"


def _comment(quoted: str) -> str:
    """Near the top, Python takes `coding: x` for the file's encoding, which can undo quoting."""
    return "# " + re.sub(r"coding(?=[:=])", "coding ", quoted)


def _block(header: str, lines: list[str]) -> str:
    return header + "\n" + textwrap.indent("\n".join(lines), "    ")


def _options(cell: Cell, axis: str) -> dict[str, Any]:
    """Recipes trust their options, and anyone may have edited a stored cell, so check them."""
    choice = cell.choices.get(axis)
    if choice is None or choice.axis != axis:
        raise InputError(f"it names no {axis}")
    technique, options = choice.technique, {}
    for name, value in choice.options.items():
        try:
            json.dumps(value, allow_nan=False)
            if name in technique.options:
                read = technique.options[name].read(value)
                value = value if value == read else read
            elif axis != "optimizer" and not technique.open_options:
                raise ValueError("is no option of it")
        except ValueError as error:
            raise InputError(f"{choice.name}: {name}: {error}") from None
        options[name] = value
    return technique.with_defaults(options)


def _recipe(cell: Cell) -> tuple[Recipe, list[str]]:
    options = {axis: _options(cell, axis) for axis in catalog.AXES}
    traits = {axis: cell.choices[axis].technique.traits_with(options[axis]) for axis in options}
    recipe = Recipe(
        cell=dict(options),
        traits=frozenset().union(*traits.values()),
        trains=cell.measure.name != "inference",
        accumulation=cell.train.accumulation,
        warmup_steps=cell.train.schedule.warmup_steps(cell.train.steps),
        optimizer_options=dict(options["optimizer"]),
    )
    left_out = []
    for axis in (*_BUILD_ORDER, "optimizer"):
        choice = cell.choices[axis]
        recipe.name, own = choice.name, options[axis] | dict(choice.technique.fixed)
        if axis == "compile" and choice.target:
            own["backend"] = Code(_import(choice.target))
        if write := _writer(choice.technique, traits[axis]):
            write(recipe, own)
        elif axis != "optimizer" and choice.name != catalog.default(axis).name:
            left_out.append(_comment(f"NOT INCLUDED, so add it: {axis} {choice.name!r}, {own!r}."))
    if "warmup_steps" in cell.choices["optimizer"].technique.options and _averages(recipe):
        recipe.optimizer_options.setdefault("warmup_steps", recipe.warmup_steps)
    return recipe, left_out


def _writer(technique: Technique, traits: frozenset[Trait]) -> Writer | None:
    if technique.recipe or technique.axis == "optimizer":
        return technique.recipe
    by_trait = next((write for trait, write in recipes.BY_TRAIT.items() if trait in traits), None)
    if by_trait is None and technique.axis == "precision":
        casts = {"weights", "autocast"} & set(technique.fixed) and Trait.FP32_COPIES not in traits
        if casts or technique is catalog.default("precision"):
            return recipes.precision
    return by_trait


def _averages(recipe: Recipe) -> bool:
    return Trait.SCHEDULE_FREE in recipe.traits


def _may_average(cell: Cell) -> bool:
    """Users' own optimizers declare no traits, so the code has to look for train and eval."""
    return cell.choices["optimizer"].technique.open_options


def _replays(cell: Cell, recipe: Recipe) -> bool:
    """Whether CUDA graphs run, each replay of which overwrites the last one's outputs."""
    options = {**recipe.cell["compile"], **cell.choices["compile"].technique.fixed}
    asked = asks_for_cuda_graphs(options) or options.get("mode") == "max-autotune"
    return asked and cell.device == "cuda"


def _import(target: str) -> str:
    where, _, attribute = target.rpartition(":")
    if not where.endswith(".py"):
        return call("pkgutil.resolve_name", target)
    first, *rest = attribute.split(".")
    found = f"{call('runpy.run_path', where)}[{first!r}]"
    for name in rest:
        found = f"getattr({found}, {name!r})"
    return found


def _optimizer(choice: Choice, recipe: Recipe) -> Iterator[str]:
    if choice.target:
        yield f"own = {_import(choice.target)}"
        groups = call("optlab.optim.param_groups", "adamw", MODEL) + "  # no decay on biases, norms"
        make = call("own", Code("groups"), options=recipe.optimizer_options)
    elif not recipe.wrappers:
        options = recipe.optimizer_options
        yield "self.optimizer = " + call("optlab.optim.create", choice.name, MODEL, options=options)
        return
    else:
        yield "options = " + call("dict", options=recipe.optimizer_options)
        groups = f"optlab.optim.param_groups({choice.name!r}, model, **options)"
        make = f"optlab.optim.create({choice.name!r}, groups, **options)"
    yield f"groups = {groups}"
    for depth, wrap in enumerate(recipe.wrappers):
        maker = "make" if depth == 0 else f"make_{depth}"
        yield "\n" + _block(f"def {maker}(groups):", [f"return {make}"]) + "\n"
        make = wrap(Code("groups"), Code(maker))
    yield f"self.optimizer = {make}"


def _init(cell: Cell, recipe: Recipe) -> Iterator[str]:
    seeded = isinstance(recipe.optimizer_options.get("seed"), Code)
    yield f"def __init__(self, model, loss_fn, device={cell.device!r}{', seed=0' * seeded}):"
    yield "self.device = device = torch.device(device)"
    yield from recipe.setup
    yield f"self.model, self.loss_fn = model.{'train' if recipe.trains else 'eval'}(), loss_fn"
    if not recipe.trains:
        return
    yield from _optimizer(cell.choices["optimizer"], recipe)
    if recipe.grad_scaler:
        yield f"self.scaler = {recipe.grad_scaler}"
    if recipe.before_step:
        yield "self.steps = 0"
    if _may_average(cell):
        inner = "self.optimizer" + ".inner_optimizers()[0]" * len(recipe.wrappers)
        yield f'self.averages = all(hasattr({inner}, x) for x in ("train", "eval"))'
        yield _block("if self.averages:", ["self.optimizer.train()"])
    if not _averages(recipe):
        schedule = cell.train.schedule
        shape = {"warmup": recipe.warmup_steps, "min_ratio": schedule.min_ratio}
        shape |= {"decay": schedule.decay} if schedule.name == "wsd" else {}
        factor = call("lr_factor", Code("update"), schedule.name, Code("STEPS"), options=shape)
        factor = f"1 if self.averages else {factor}" if _may_average(cell) else factor
        arguments = Code("self.optimizer"), Code(f"lambda update: {factor}")
        yield "self.scheduler = " + call("torch.optim.lr_scheduler.LambdaLR", *arguments)


def _loss(recipe: Recipe) -> Iterator[str]:
    yield "def loss(self, batch):"
    line = "return self.loss_fn(self.model, batch)"
    yield _block(f"with {', '.join(recipe.contexts)}:", [line]) if recipe.contexts else line


def _step(cell: Cell, recipe: Recipe) -> Iterator[str]:
    scaled, clip = recipe.grad_scaler is not None, cell.train.clip
    backward = "self.scaler.scale(loss).backward()" if scaled else "loss.backward()"
    backward = "self.optimizer.backward(loss)" if recipe.wrapper_steps else backward
    replays = _replays(cell, recipe)
    mark = ["torch.compiler.cudagraph_mark_step_begin()"] * replays
    if recipe.accumulation == 1:
        yield "def step(self, batch):"
        yield '"""One update. Returns the training loss."""'
        yield from (*recipe.before_step, *mark, "loss = self.loss(batch)", backward)
    else:
        yield "def step(self, *batches):"
        yield '"""One update, from ACCUMULATION batches of one size. Returns the training loss."""'
        yield from (*recipe.before_step, "total = 0")
        if replays:
            zeros = "param.grad = torch.zeros_like(param) if param.requires_grad else None"
            yield "# A gradient in the CUDA graph's own memory would not survive the next replay."
            yield _block("for param in self.model.parameters():", [zeros])
        lines = [*mark, "loss = self.loss(batch).float() / len(batches)", backward]
        yield _block("for batch in batches:", [*lines, "total = total + loss.detach()"])
    if clip and recipe.wrapper_steps:
        yield f"self.optimizer.clip_grad_norm({clip!r})"
    elif clip:
        yield from ["self.scaler.unscale_(self.optimizer)"] * scaled
        yield f"torch.nn.utils.clip_grad_norm_(self.model.parameters(), {clip!r})"
    applied = None
    if scaled:
        yield "scale = self.scaler.get_scale()"
        yield from ("self.scaler.step(self.optimizer)", "self.scaler.update()")
        applied = "self.scaler.get_scale() >= scale"
    else:
        yield "self.optimizer.step()"
        if recipe.wrapper_steps and Trait.SCALES_LOSS in recipe.traits:
            applied = "not self.optimizer.step_skipped"
    yield "self.optimizer.zero_grad()"
    if not _averages(recipe):
        line = "self.scheduler.step()"
        yield _block(f"if {applied}:  # an overflow skips the update", [line]) if applied else line
    yield from ["self.steps += 1"] * bool(recipe.before_step)
    loss = "loss.detach()" + ".clone()" * replays
    yield f"return {loss}" if recipe.accumulation == 1 else "return total"


def _evaluating(cell: Cell, recipe: Recipe) -> Iterator[str]:
    def switch(mode: str) -> list[str]:
        line = f"self.optimizer.{mode}()"
        if recipe.trains and _averages(recipe):
            return [line]
        return [_block("if self.averages:", [line])] if recipe.trains and _may_average(cell) else []

    yield "@contextlib.contextmanager\ndef evaluating(self):"
    if switch("eval"):
        yield '"""Evaluate and save in here, at the averaged weights. BatchNorm needs a refresh."""'
    yield from ("self.model.eval()", *switch("eval"), _block("with torch.no_grad():", ["yield"]))
    yield from (*switch("train"), *["self.model.train()"] * recipe.trains)
