"""What the code for every framework shares: a cell's recipe, its optimizer and its schedule."""

import json
import re
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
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
from optlab.targets import is_saved

MARK_STEP = "torch.compiler.cudagraph_mark_step_begin()"
MATH_ATTENTION = "torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)"
OWN_GRADIENTS = "# A gradient in the CUDA graph's own memory would not survive the next replay."


@dataclass(frozen=True)
class Setup:
    """A cell, and what its techniques and its trials ask of the code that trains it."""

    cell: Cell
    recipe: Recipe
    left_out: dict[str, str]
    """By axis, the techniques that have no recipe."""
    stop_step: int | None
    needs: Sequence[str]

    @property
    def averages(self) -> bool:
        return Trait.SCHEDULE_FREE in self.recipe.traits

    @property
    def may_average(self) -> bool:
        """Users' own optimizers declare no traits, so the code has to ask the optimizer."""
        return self.cell.choices["optimizer"].technique.open_options

    @property
    def seeded(self) -> bool:
        return isinstance(self.recipe.optimizer_options.get("seed"), Code)

    @property
    def wrapper_scales(self) -> bool:
        """Whether the loss scale belongs to an optimizer wrapper, and not to a GradScaler."""
        return self.recipe.wrapper_steps and Trait.SCALES_LOSS in self.recipe.traits

    @property
    def replays(self) -> bool:
        """Whether CUDA graphs run, each replay of which overwrites the last one's outputs."""
        options = {**self.recipe.cell["compile"], **self.cell.choices["compile"].technique.fixed}
        asked = asks_for_cuda_graphs(options) or options.get("mode") == "max-autotune"
        return asked and self.cell.device == "cuda"


@dataclass(frozen=True)
class Program:
    """One framework's code, short of its heading and the imports that all of them have."""

    definitions: list[str]
    not_included: list[str]
    library: str | None = None
    """The line that imports the framework."""


def comment(quoted: str) -> str:
    """Near the top, Python takes `coding: x` for the file's encoding, which can undo quoting."""
    return "# " + re.sub(r"coding(?=[:=])", "coding ", quoted)


def block(header: str, lines: list[str]) -> str:
    return header + "\n" + textwrap.indent("\n".join(lines), "    ")


def methods(each: Iterable[Iterable[str]]) -> str:
    """Each is a header and its lines, or nothing if the method is not needed."""
    written = filter(None, map(list, each))
    return "\n\n".join(block(header, lines) for header, *lines in written)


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


def read_setup(
    cell: Cell, blocks: Sequence[str], stop_step: int | None, needs: Sequence[str]
) -> Setup:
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
    left_out = {
        axis: _left_out(choice, choice.options)
        for axis, choice in cell.choices.items()
        if axis not in catalog.AXES
    }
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
            left_out[axis] = _left_out(choice, own)
        if axis == build_order(last=Stage.ADAPTER)[-1]:
            recipe.setup += after_swaps
    setup = Setup(cell, recipe, left_out, stop_step, needs)
    if "warmup_steps" in cell.choices["optimizer"].technique.options and setup.averages:
        recipe.optimizer_options.setdefault("warmup_steps", recipe.warmup_steps)
    return setup


def _left_out(choice: Choice, options: dict[str, Any]) -> str:
    axis = repr(choice.axis)[1:-1]
    return f"{axis} {choice.name!r}, {options!r}."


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
    return [read, later, block("if not later:", [load])], [block("if later:", [load])]


def _writer(technique: Technique, traits: frozenset[Trait]) -> Writer | None:
    if technique.recipe or technique.axis == "optimizer":
        return technique.recipe
    by_trait = next((write for trait, write in recipes.BY_TRAIT.items() if trait in traits), None)
    if by_trait is None and technique.axis == "precision":
        casts = {"weights", "autocast"} & set(technique.fixed) and Trait.FP32_COPIES not in traits
        if casts or technique is catalog.default("precision"):
            return recipes.precision
    return by_trait


def _import(target: str) -> str:
    if is_saved(target):
        return call("optlab.targets.load_target", target)
    where, _, attribute = target.rpartition(":")
    if not where.endswith(".py"):
        return call("pkgutil.resolve_name", target)
    first, *rest = attribute.split(".")
    found = f"{call('runpy.run_path', where)}[{first!r}]"
    for name in rest:
        found = f"getattr({found}, {name!r})"
    return found


def optimizer_lines(setup: Setup, name: str) -> Iterator[str]:
    """The lines that build the optimizer, as `name`."""
    choice, recipe = setup.cell.choices["optimizer"], setup.recipe
    arguments, options = (choice.target or choice.name, MODEL), recipe.optimizer_options
    if not recipe.wrappers:
        yield f"{name} = " + call("optlab.optim.create", *arguments, options=options)
        return
    yield "make = " + call("optlab.optim.Builder", *arguments, options=options)
    yield "groups = make.param_groups()"
    *inner, outermost = recipe.wrappers
    maker = "make"
    for depth, wrap in enumerate(inner, 1):
        made, maker = wrap(Code("groups"), Code(maker)), f"make_{depth}"
        yield "\n" + block(f"def {maker}(groups):", [f"return {made}"]) + "\n"
    yield f"{name} = {outermost(Code('groups'), Code(maker))}"


def starting_mode(setup: Setup) -> Iterator[str]:
    if not setup.recipe.trains:
        yield "model.eval()"
    elif setup.cell.workload.target:
        line = "optlab.nn.start_training(model)  # Layers in eval mode stay so."
        yield block("if model.training:", [line])
    else:
        yield "model.train()"


def scheduler(setup: Setup, optimizer: str, update: str = "update") -> str:
    """The schedule as a LambdaLR. `update` is the expression for the updates applied so far."""
    schedule = setup.cell.train.schedule
    shape = {"warmup": setup.recipe.warmup_steps, "min_ratio": schedule.min_ratio}
    shape |= {"decay": schedule.decay} if schedule.name == "wsd" else {}
    shape |= {"from_zero": True} if schedule.from_zero else {}
    length = Code("STEPS" if setup.stop_step is None else "SCHEDULE_LENGTH")
    factor = call("lr_factor", Code(update), schedule.name, length, options=shape)
    factor = f"1 if self.averages else {factor}" if setup.may_average else factor
    function = Code(f"lambda update: {1 if setup.averages else factor}")
    return call("torch.optim.lr_scheduler.LambdaLR", Code(optimizer), function)
