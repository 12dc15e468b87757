"""Calling the functions of `optlab.nn` for a trial, and recording what they did."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from optlab.errors import InvalidError, UnavailableError
from optlab.nn import Replacement, find_heads
from optlab.worker.treatments.base import Treatment

_BY_CHOICE = ("excluded", "not included", "it is the head", "it is trained in full")


@contextmanager
def refusals(treatment: Treatment) -> Iterator[None]:
    """Turn what optlab.nn refuses into the trial's status."""
    try:
        yield
    except ValueError as error:
        raise InvalidError(f"{treatment.choice.label}: {error}") from error
    except ImportError as error:
        raise UnavailableError(f"{treatment.choice.label}: {error}") from error


def selection(treatment: Treatment) -> dict[str, Any]:
    """Take `include` and `exclude` out of the options. The head stays plain unless asked for."""
    options = treatment.options
    include, exclude = options.pop("include", None), list(options.pop("exclude", ()))
    wanted = options.pop("head", False) or include is not None
    if not wanted and (heads := find_heads(treatment.run.model)):
        exclude += [f"^{head}" for head in heads]
    elif not wanted and not exclude:
        note_no_head(treatment)
    return {"include": include, "exclude": exclude}


def note_no_head(treatment: Treatment) -> None:
    """For a technique that spares the output layer, on a model in which none was recognised."""
    treatment.run.recorder.notes.append(
        f"No output layer was recognised, so {treatment.choice.name} spared none. "
        "To spare it, name that module head."
    )


def swapped(treatment: Treatment, swap: Callable[[], Replacement]) -> list[Any]:
    """Make a swap, record what it did, and return the new layers."""
    run, choice = treatment.run, treatment.choice
    with refusals(treatment):
        report = swap()
        if not report.replaced:
            raise ValueError(f"this model has no layer that it can take ({report})")
    run.recorder.details[choice.axis] = {"replaced": report.replaced, "skipped": report.skipped}
    if not all(reason.startswith(_BY_CHOICE) for reason in report.skipped.values()):
        run.recorder.notes.append(f"{report}.")
    return [run.model.get_submodule(name) for name in report.replaced]
