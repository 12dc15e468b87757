"""Checking a suite's `tune` against the options that its optimizers take."""

from collections.abc import Iterator, Sequence
from typing import Any

from optlab import catalog
from optlab.catalog import OptimizerTechnique
from optlab.catalog.option import Option
from optlab.catalog.param_groups import (
    LR_SCALE,
    PARAM_GROUPS,
    ROLES,
    GroupError,
    flat_options,
    group_option,
    is_rules,
    read_rules,
    scales_lr,
)
from optlab.config.choices import listed
from optlab.config.document import Document, Key, read_loose
from optlab.errors import suggest
from optlab.schema.settings import Tune
from optlab.schema.trial import Choice

_INITIAL_POINTS = 3
"""The number of values that the search of a numeric option starts with."""
_DEFAULT_POINTS = 5
"""Enough values to also extend the range past an edge, and to refine."""


def option_of(choice: Choice, name: str) -> Option | None:
    """An optimizer's option by name, such as `lr` or `embeddings.lr_scale`.

    A user's optimizer has those that the suite sets.
    """
    entry, own = choice.technique, _own_name(choice, name)
    assert isinstance(entry, OptimizerTechnique)
    has_groups = is_rules(choice.options.get(PARAM_GROUPS, {}))  # It may be a user's argument.
    if own != name and not (has_groups and group_option(entry, own)):
        return None
    if own == "lr_scale" and own != name:
        return LR_SCALE if scales_lr(entry) else None
    if own in entry.options:
        return entry.options[own]
    if own == "lr" and entry.open_options:
        return Option("float", above=0)
    if name not in flat_options(choice.options) and own not in choice.options:
        return None
    return Option("float" if isinstance(start_of(choice, name), float) else "any", minimum=None)


def start_of(choice: Choice, name: str) -> Any:
    """An option's value before tuning. A group that does not set it has the optimizer's."""
    own = _own_name(choice, name)
    inherited = LR_SCALE.default if own == "lr_scale" and own != name else choice.options.get(own)
    return flat_options(choice.options).get(name, inherited)


def _own_name(choice: Choice, name: str) -> str:
    """The name without its group, which may have dots of its own."""
    return name if name in choice.options else name.rpartition(".")[2]


def values_of(choice: Choice, name: str, given: list[Any] | None) -> list[Any] | None:
    """The values to try, the optimizer's own first; None for a number that is searched freely."""
    option = option_of(choice, name)
    assert option
    if given is None and option.kind != "bool" and not option.choices:
        return None
    values: list[Any] = []
    for value in map(option.read, given or option.choices or (False, True)):
        if value not in values:
            values.append(value)
    return sorted(values, key=lambda value: value != start_of(choice, name))


def checked_tune(
    document: Document, tune: Tune, optimizers: list[Choice], measure: Choice, seeds: list[int]
) -> Tune:
    """`tune` with its values as lists, and enough trials to try them."""
    if measure.name != catalog.default("measure").name:
        cause = f"compares final losses, and measure: {measure.name} has none. Drop either."
        raise document.error(("tune",), cause)
    if tune.seed in seeds:
        cause = f"{tune.seed} is one of the suite's seeds, so the results would look too good"
        raise document.error(("tune", "seed"), cause)
    options = {
        name: _checked_values(document, optimizers, name, given, key)
        for name, given, key in _named(optimizers, tune.options, ())
    }
    rates = len(options.get("lr") or ())
    if "trials" not in tune.model_fields_set:
        trials = (rates or tune.trials) + _further_trials(optimizers, options, _DEFAULT_POINTS)
        return tune.model_copy(update={"options": options, "trials": trials})
    further = _further_trials(optimizers, options, _INITIAL_POINTS)
    needed = further + (rates or _INITIAL_POINTS * (further > 0))
    if tune.trials < needed:
        cause = f"must be at least {needed} to try lr and tune.options, not {tune.trials}"
        raise document.error(("tune", "trials"), cause)
    return tune.model_copy(update={"options": options})


def _named(
    optimizers: list[Choice], options: dict[str, Any], path: tuple[str, ...]
) -> Iterator[tuple[str, Any, Key]]:
    """Each option's name, values and key. A group's may be nested, and under `param_groups`."""
    for word, given in options.items():
        name = ".".join((*path, word)).removeprefix(f"{PARAM_GROUPS}.")
        is_option = name != PARAM_GROUPS and any(option_of(each, name) for each in optimizers)
        if isinstance(given, dict) and given and not is_option:
            yield from _named(optimizers, given, (*path, word))
        else:
            yield name, given, ("tune", "options", *path, word)


def _further_trials(optimizers: list[Choice], options: dict[str, Any], per_number: int) -> int:
    """Trials beyond the lr search, for the optimizer that needs the most.

    Each option's first value is tried along with lr.
    """
    return max(
        sum(
            len(values_of(choice, name, given) or range(per_number)) - 1
            for name, given in options.items()
            if name != "lr" and option_of(choice, name)
        )
        for choice in optimizers
    )


def _checked_values(
    document: Document, optimizers: Sequence[Choice], name: str, given: Any, key: Key
) -> list[Any] | None:
    accepting = [(choice, option) for choice in optimizers if (option := option_of(choice, name))]
    if not accepting:
        known = {word: None for each in optimizers for word in each.technique.options}
        known |= {word: None for each in optimizers for word in each.options}
        if "." in name or name == "lr_scale":
            group = name.rpartition(".")[0] or ROLES[0]
            names = [f"{group}.{word}" for word in ("lr_scale", *known)]
            known = {x: None for x in names if any(option_of(each, x) for each in optimizers)}
        own = any(choice.target for choice in optimizers)
        hint = " For your own, give the option a value in the suite first." * own
        cause = f"no optimizer of this suite takes it. {suggest(name, known)}{hint}"
        raise document.error(key, cause)
    if any(option.kind == "any" for _, option in accepting):
        given = read_loose(document, key, given)
    items = None if given in (None, "auto") else listed(given, key)
    if items == []:
        raise document.error(key, "needs at least one value")
    for choice, option in accepting:
        if items is None and values_of(choice, name, None) is None:
            if name != "lr" and not _has_scale(option, start_of(choice, name)):
                cause = f"has no scale to search for {choice.label}. List its values: {name}: [...]"
                raise document.error(key, cause)
            if name != "lr" and (fault := _fault(choice, name, start_of(choice, name))):
                raise document.error(key, f"{fault} (for {choice.label})")
            continue
        for place, value in items or [(key, each) for each in values_of(choice, name, None) or ()]:
            try:
                if value is None:
                    raise ValueError("needs a value")
                fault = _fault(choice, name, option.read(value))
            except ValueError as error:
                fault = str(error)
            if fault:
                raise document.error(place, f"{fault} (for {choice.label})")
    return None if items is None else [value for _, value in items]


def _fault(choice: Choice, name: str, value: Any) -> str | None:
    """Why the optimizer's options would not fit together with this value."""
    entry, options = choice.technique, choice.with_options(**{name: value}).options
    assert isinstance(entry, OptimizerTechnique)
    if _own_name(choice, name) == name:
        return entry.validate(options)
    try:
        read_rules(entry, options[PARAM_GROUPS], options)
    except GroupError as error:
        return error.cause
    return None


def _has_scale(option: Option, start: Any) -> bool:
    """Whether every positive number is allowed, and there is one to start from."""
    bounded = option.minimum or option.above or option.below is not None
    return (
        option.kind == "float"
        and not bounded
        and option.maximum is None
        and start is not None
        and start >= 0
    )
