"""Python that sets a cell up in the user's own code, from the recipes of its techniques."""

import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from optlab import catalog
from optlab.catalog import Technique
from optlab.catalog import recipe as recipes
from optlab.catalog.axes import Stage, build_order
from optlab.catalog.compilers import asks_for_cuda_graphs
from optlab.catalog.recipe import MODEL, Code, Recipe, Writer, call
from optlab.catalog.traits import Trait
from optlab.errors import InputError
from optlab.schema.trial import Cell, Choice

_DOCSTRING = '''\
"""Hand it a new model, and `loss_fn(model, batch)`, which returns the batch's mean loss.

Batches belong on the device, with the model's floating inputs in `dtype`.
"""
'''


def snippet(
    cell: Cell, blocks: Sequence[str] = (), stop_step: int | None = None, needs: Sequence[str] = ()
) -> str:
    """A class `Trainer`. A technique that has no recipe is named at the top, as left to do.

    `blocks` names the modules that the cell's trials checkpointed. With `stop_step`, training
    ends there, partway through the cell's schedule. `needs` are its trials' `step_needs`.
    """
    try:
        recipe, left_out = _recipe(cell, blocks)
    except InputError as error:
        return _comment(f"There is no code for {cell.label!r}: {str(error)!r}") + "\n"
    train = cell.train
    head = [_comment(f"Sets up {cell.label!r}."), *left_out, "import contextlib"]
    methods = [_init(cell, recipe, stop_step is not None), _loss(recipe)]
    if recipe.trains:
        methods.append(_step(cell, recipe, needs))
    methods.append(_evaluating(cell, recipe))
    body = "\n\n".join(_block(header, lines) for header, *lines in map(list, methods))
    head += [f"import {module}" for module in ("pkgutil", "runpy") if f" {module}." in body]
    head += ["", "import torch", "", "import optlab"]
    head += ["from optlab.optim import lr_factor"] * ("lr_factor(" in body)
    head += ["", f"BATCH_SIZE = {train.batch_size}"]
    if recipe.trains:
        why = "  # Validation is best here, and gets worse afterwards." if stop_step else ""
        head += [f"STEPS = {stop_step or train.steps}{why}"]
        head += [f"SCHEDULE_LENGTH = {train.steps}"] * ("SCHEDULE_LENGTH," in body)
        head += [f"ACCUMULATION = {train.accumulation}"]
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
                raise ValueError("is not one of its options")
        except ValueError as error:
            raise InputError(f"{choice.name}: {name}: {error}") from None
        options[name] = value
    return technique.with_defaults(options)


def _recipe(cell: Cell, blocks: Sequence[str]) -> tuple[Recipe, list[str]]:
    options = {axis: _options(cell, axis) for axis in catalog.AXES}
    traits = {axis: cell.choices[axis].technique.traits_with(options[axis]) for axis in options}
    recipe = Recipe(
        cell=dict(options),
        traits=frozenset().union(*traits.values()),
        trains=cell.measure.name != "inference",
        accumulation=cell.train.accumulation,
        steps=cell.train.steps,
        warmup_steps=cell.train.schedule.warmup_steps(cell.train.steps),
        # The user's model stands in for a reference workload's, and has other names.
        blocks=tuple(map(str, blocks)) if cell.workload.target else (),
        optimizer_options=dict(options["optimizer"]),
    )
    left_out = [
        _left_out(choice, choice.options)
        for axis, choice in cell.choices.items()
        if axis not in catalog.AXES
    ]
    before_swaps, after_swaps = _initial_weights(cell)
    recipe.setup += before_swaps
    for axis in build_order():
        choice = cell.choices[axis]
        recipe.name, own = choice.name, options[axis] | dict(choice.technique.fixed)
        if axis == "compile" and choice.target:
            own["backend"] = Code(_import(choice.target))
        if write := _writer(choice.technique, traits[axis]):
            write(recipe, own)
        elif axis != "optimizer" and not choice.is_default:
            left_out.append(_left_out(choice, own))
        if axis == build_order(last=Stage.ADAPTER)[-1]:
            recipe.setup += after_swaps
    if "warmup_steps" in cell.choices["optimizer"].technique.options and _averages(recipe):
        recipe.optimizer_options.setdefault("warmup_steps", recipe.warmup_steps)
    return recipe, left_out


def _left_out(choice: Choice, options: dict[str, Any]) -> str:
    axis = repr(choice.axis)[1:-1]
    return _comment(f"NOT INCLUDED, so add it: {axis} {choice.name!r}, {options!r}.")


def _initial_weights(cell: Cell) -> tuple[list[str], list[str]]:
    """The lines for `train.init_from`: those before the layer swaps and adapters, and after."""
    if cell.train.init_from is None:
        return [], []
    read = "weights = " + call("optlab.nn.read_weights", cell.train.init_from)
    strict = {} if cell.train.init_strict else {"strict": False}
    load = call("optlab.nn.load_weights", MODEL, Code("weights"), options=strict)
    if all(cell.choices[axis].is_default for axis in build_order(Stage.LAYERS, Stage.ADAPTER)):
        return [read, load], []
    later = "later = weights.needs_swaps(model)"
    return [read, later, _block("if not later:", [load])], [_block("if later:", [load])]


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
    """Users' own optimizers declare no traits, so the code has to ask the optimizer."""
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
    arguments, options = (choice.target or choice.name, MODEL), recipe.optimizer_options
    if not recipe.wrappers:
        yield "self.optimizer = " + call("optlab.optim.create", *arguments, options=options)
        return
    yield "make = " + call("optlab.optim.Builder", *arguments, options=options)
    yield "groups = make.param_groups()"
    *inner, outermost = recipe.wrappers
    maker = "make"
    for depth, wrap in enumerate(inner, 1):
        made, maker = wrap(Code("groups"), Code(maker)), f"make_{depth}"
        yield "\n" + _block(f"def {maker}(groups):", [f"return {made}"]) + "\n"
    yield f"self.optimizer = {outermost(Code('groups'), Code(maker))}"


def _init(cell: Cell, recipe: Recipe, stops_early: bool) -> Iterator[str]:
    seeded = isinstance(recipe.optimizer_options.get("seed"), Code)
    counts = recipe.trains and recipe.accumulation > 1
    more = ", seed=0" * seeded + ", count=lambda batch: 1" * counts
    yield f"def __init__(self, model, loss_fn, device={cell.device!r}{more}):"
    if counts:
        yield '"""`count` is Workload.count: how many items the loss of a batch is the mean of."""'
        yield "self.count = count"
    yield "self.device = device = torch.device(device)"
    if not recipe.trains:
        yield "model.eval()"
    elif cell.workload.target:
        line = "optlab.nn.start_training(model)  # Layers in eval mode stay so."
        yield _block("if model.training:", [line])
    else:
        yield "model.train()"
    yield from recipe.setup
    yield "self.model, self.loss_fn = model, loss_fn"
    if not recipe.trains:
        return
    yield from _optimizer(cell.choices["optimizer"], recipe)
    if recipe.grad_scaler:
        yield f"self.scaler = {recipe.grad_scaler}"
    if recipe.before_step:
        yield "self.steps = 0"
    if _may_average(cell):
        yield "self.averages = optlab.optim.is_schedule_free(self.optimizer)"
    if not _averages(recipe):
        schedule = cell.train.schedule
        shape = {"warmup": recipe.warmup_steps, "min_ratio": schedule.min_ratio}
        shape |= {"decay": schedule.decay} if schedule.name == "wsd" else {}
        shape |= {"from_zero": True} if schedule.from_zero else {}
        length = Code("SCHEDULE_LENGTH" if stops_early else "STEPS")
        factor = call("lr_factor", Code("update"), schedule.name, length, options=shape)
        factor = f"1 if self.averages else {factor}" if _may_average(cell) else factor
        arguments = Code("self.optimizer"), Code(f"lambda update: {factor}")
        yield "self.scheduler = " + call("torch.optim.lr_scheduler.LambdaLR", *arguments)


def _loss(recipe: Recipe) -> Iterator[str]:
    yield "def loss(self, batch):"
    line = "return self.loss_fn(self.model, batch)"
    yield _block(f"with {', '.join(recipe.contexts)}:", [line]) if recipe.contexts else line


def _step(cell: Cell, recipe: Recipe, needs: Sequence[str]) -> Iterator[str]:
    scaled, single = recipe.grad_scaler is not None, recipe.accumulation == 1
    if single:
        yield "def step(self, batch):"
        yield '"""One update. Returns the training loss."""'
    else:
        yield "def step(self, *batches):"
        yield '"""One update, from ACCUMULATION batches. Returns the training loss."""'
    yield from recipe.before_step
    passes = list(_passes(cell, recipe, "graph" in needs))
    loss = "loss.detach()" + ".clone()" * _replays(cell, recipe) if single else "total"
    if "closure" in needs:
        lines = ["self.optimizer.zero_grad()", *passes, f"losses.append({loss})"]
        yield from ("losses = []\n", _block("def closure():", [*lines, "return losses[-1]\n"]))
        yield from ["closure()"] * ("gradients" in needs)
        loss = "losses[0]"
    else:
        yield from passes
    applied = None
    if scaled:
        yield "scale = self.scaler.get_scale()"
        yield from ("self.scaler.step(self.optimizer)", "self.scaler.update()")
        applied = "self.scaler.get_scale() >= scale"
    else:
        yield f"self.optimizer.step({'closure' * ('closure' in needs)})"
        if recipe.wrapper_steps and Trait.SCALES_LOSS in recipe.traits:
            applied = "not self.optimizer.step_skipped"
    yield "self.optimizer.zero_grad()"
    if not _averages(recipe):
        line = "self.scheduler.step()"
        yield _block(f"if {applied}:  # an overflow skips the update", [line]) if applied else line
    yield from ["self.steps += 1"] * bool(recipe.before_step)
    yield f"return {loss}"


def _passes(cell: Cell, recipe: Recipe, keeps_graph: bool) -> Iterator[str]:
    """Forward, backward and clipping."""
    scaled, clip = recipe.grad_scaler is not None, cell.train.clip
    backward = f"loss.backward({'create_graph=True' * keeps_graph})"
    backward = "self.scaler.scale(loss).backward()" if scaled else backward
    backward = "self.optimizer.backward(loss)" if recipe.wrapper_steps else backward
    replays = _replays(cell, recipe)
    mark = ["torch.compiler.cudagraph_mark_step_begin()"] * replays
    share = ".float() * (self.count(batch) / items)" * (recipe.accumulation > 1)
    forward = f"loss = self.loss(batch){share}"
    if keeps_graph:
        kernel = "torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)"
        forward = _block(f"with {kernel}:", [forward])
    if recipe.accumulation == 1:
        yield from (*mark, forward, backward)
    else:
        yield "total, items = 0, sum(map(self.count, batches))"
        if replays:
            zeros = "param.grad = torch.zeros_like(param) if param.requires_grad else None"
            yield "# A gradient in the CUDA graph's own memory would not survive the next replay."
            yield _block("for param in self.model.parameters():", [zeros])
        lines = [*mark, forward, backward, "total = total + loss.detach()"]
        yield _block("for batch in batches:", lines)
    if clip and recipe.wrapper_steps:
        yield f"self.optimizer.clip_grad_norm({clip!r})"
    elif clip:
        yield from ["self.scaler.unscale_(self.optimizer)"] * scaled
        yield f"torch.nn.utils.clip_grad_norm_(self.model.parameters(), {clip!r})"


def _evaluating(cell: Cell, recipe: Recipe) -> Iterator[str]:
    def switch(mode: str) -> list[str]:
        line = f"self.optimizer.{mode}()"
        if recipe.trains and _averages(recipe):
            return [line]
        return [_block("if self.averages:", [line])] if recipe.trains and _may_average(cell) else []

    yield "@contextlib.contextmanager\ndef evaluating(self):"
    if switch("eval"):
        yield '"""Evaluate and save in here, at the averaged weights. BatchNorm needs a refresh."""'
    modes = "with optlab.nn.keeping_modes(self.model), torch.no_grad():"
    yield from (*switch("eval"), _block(modes, ["self.model.eval()", "yield"]), *switch("train"))
