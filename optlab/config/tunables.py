"""Checking a suite's `tune` against the options that its optimizers take."""

from collections.abc import Sequence
from typing import Any

from optlab import catalog
from optlab.catalog.option import Option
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
    """An optimizer's option by name. A user's optimizer has those that the suite sets."""
    if name in choice.technique.options:
        return choice.technique.options[name]
    if name == "lr" and choice.technique.open_options:
        return Option("float", above=0)
    if name not in choice.options:
        return None
    return Option("float" if isinstance(choice.options[name], float) else "any", minimum=None)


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
    return sorted(values, key=lambda value: value != choice.options.get(name))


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
        name: _checked_values(document, optimizers, name, given)
        for name, given in tune.options.items()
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
    document: Document, optimizers: Sequence[Choice], name: str, given: Any
) -> list[Any] | None:
    key: Key = ("tune", "options", name)
    accepting = [(choice, option) for choice in optimizers if (option := option_of(choice, name))]
    if not accepting:
        known = {word: None for each in optimizers for word in each.technique.options}
        known |= {word: None for each in optimizers for word in each.options}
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
            if name != "lr" and not _has_scale(option, choice.options.get(name)):
                cause = f"has no scale to search for {choice.label}. List its values: {name}: [...]"
                raise document.error(key, cause)
            continue
        for place, value in items or [(key, each) for each in values_of(choice, name, None) or ()]:
            try:
                if value is None:
                    raise ValueError("needs a value")
                fault = choice.technique.validate(choice.options | {name: option.read(value)})
            except ValueError as error:
                fault = str(error)
            if fault:
                raise document.error(place, f"{fault} (for {choice.label})")
    return None if items is None else [value for _, value in items]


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
