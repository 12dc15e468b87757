"""One value of one axis, as plain data."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from optlab.catalog.host import Need
from optlab.catalog.option import Option, Options
from optlab.catalog.recipe import Writer
from optlab.catalog.traits import Trait
from optlab.errors import InputError, suggest


@dataclass(frozen=True, kw_only=True)
class Technique:
    """A catalog entry. Code is named as `module:attr`, and loads only in a trial's process."""

    axis: str
    name: str
    summary: str
    target: str = "optlab.worker.treatments.base:Treatment"
    """The Treatment that applies and verifies it; for a workload or measure, its function."""
    options: Mapping[str, Option] = field(default_factory=dict)
    fixed: Options = field(default_factory=dict)
    """Arguments that the name implies, which a suite cannot change."""
    traits: tuple[Trait, ...] = ()
    needs: tuple[Need, ...] = ()
    when: Callable[[Options], Iterable[Trait | Need]] = lambda options: ()
    """Further traits and needs that follow from the options."""
    validate: Callable[[Options], str | None] = lambda options: None
    """Returns an error message if the options are inconsistent, or None."""
    aliases: tuple[str, ...] = ()
    open_options: bool = False
    """Passes on options that it does not list, as users' own code does."""
    sizes: Mapping[str, Options] = field(default_factory=dict)
    """Named sets of defaults, chosen by the option `size`."""
    locate: str | None = None
    """A function, free of torch, that finds the technique's input files before anything runs.

    It takes `(options, folder)`, and returns the options with absolute paths, and a digest for each
    option that names an input. It raises InputError for a missing one.
    """
    unused_axes: Mapping[str, str] = field(default_factory=dict)
    """For a measure: the axes that must stay at their defaults, each with the cause."""
    recipe: Writer | None = None
    """Adds its lines to the code that `optlab recommend` prints, where its traits do not say."""
    arithmetic: Callable[[Options], str] | None = None
    """Techniques that return the same key share a tuning. An axis's default has `unchanged`."""

    def with_defaults(self, given: Options) -> dict[str, Any]:
        """The effective options: the defaults, then the named size, then those given."""
        options = {key: option.default for key, option in self.options.items()}
        options |= self.sizes.get(str(given.get("size") or options.get("size")), {})
        options |= given
        return {
            key: value
            for key, value in options.items()
            if value is not None or key not in self.options
        }

    def checked(self, given: Options, unread: tuple[type, ...] = ()) -> dict[str, Any]:
        """Validate keywords, except those of the `unread` types, and add defaults."""
        options = dict(given)
        for key, value in given.items():
            if key not in self.options and not self.open_options:
                raise InputError(f"{self.name} has no option '{key}'. {suggest(key, self.options)}")
            if key in self.options and not isinstance(value, unread):
                try:
                    options[key] = self.options[key].read(value)
                except ValueError as error:
                    raise InputError(f"{self.name}: {key} {error}") from None
        options = self.with_defaults(options)
        if fault := self.validate(options):
            raise InputError(f"{self.name}: {fault}")
        return options

    def traits_with(self, options: Options) -> frozenset[Trait]:
        return frozenset(self.traits).union(x for x in self.when(options) if isinstance(x, Trait))

    def needs_with(self, options: Options) -> tuple[Need, ...]:
        return self.needs + tuple(x for x in self.when(options) if isinstance(x, Need))


@dataclass(frozen=True)
class TensorShape:
    """A trainable tensor as its optimizer sees it."""

    shape: tuple[int, ...]
    element_size: int
    group: Options
    """The optimizer's options, overlaid with the keys of this tensor's parameter group."""
    starts_at_zero: bool = False
    """Known to hold only zeros at first, as LoRA's second factor does."""

    @property
    def numel(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True, kw_only=True)
class OptimizerTechnique(Technique):
    """An entry of the optimizer axis, which `optlab.optim.create` also builds from."""

    axis: str = "optimizer"
    target: str = "optlab.worker.treatments.optimizer:OptimizerTreatment"
    factory: str
    """Takes `(groups, **options)` and returns the optimizer."""
    grouping: str = "optlab.optim.groups:decay_groups"
    """Takes `(model, **options)` and returns parameter groups."""
    grouping_options: tuple[str, ...] = ()
    """Options for the grouping alone, which the factory does not get."""
    variant_of: str | None = None
    """The optimizer whose update rule it computes, fused or in fewer bits."""
    shared_options: tuple[str, ...] = ()
    """Options that hold for all parameters, so that `param_groups` cannot set them."""
    lr_scale_key: str | None = None
    """The group key that scales the update, for an optimizer that needs one lr in all groups."""
    state_bytes: Callable[[TensorShape], int] | None = None
    """The formula for one tensor's state bytes, without step counters."""


def unchanged(options: Options) -> str:
    """The `arithmetic` of a technique that computes what its axis's default does."""
    return "unchanged"


def copies(count: int) -> Callable[[TensorShape], int]:
    """State that is `count` tensors of the parameter's own shape and dtype."""
    return lambda tensor: count * tensor.numel * tensor.element_size
