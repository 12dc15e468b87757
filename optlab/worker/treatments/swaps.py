"""Replacing layers through `optlab.nn` in a trial, and checking what the new layers compute."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from optlab.errors import InvalidError, UnavailableError
from optlab.nn import Replacement, find_heads
from optlab.schema.result import Evidence
from optlab.worker.treatments.base import Treatment

_BY_CHOICE = ("excluded", "not included", "it is the head", "it is trained in full")


@contextmanager
def refusals(treatment: Treatment) -> Iterator[None]:
    """Turn the errors of optlab.nn into an invalid or unavailable status."""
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
    """Replace layers, record which, and return the new ones."""
    run, choice = treatment.run, treatment.choice
    with refusals(treatment):
        report = swap()
        if not report.replaced:
            raise ValueError(f"this model has no layer that it can take ({report})")
    run.recorder.details[choice.axis] = {"replaced": report.replaced, "skipped": report.skipped}
    if not all(reason.startswith(_BY_CHOICE) for reason in report.skipped.values()):
        run.recorder.notes.append(f"{report}.")
    return [run.model.get_submodule(name) for name in report.replaced]


class LayerWatch(TorchDispatchMode):
    """Notes which of the layers a forward pass calls. Subclasses look at their operators."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__()
        self.layers = list(layers)
        self.called: set[nn.Module] = set()
        self.inside: nn.Module | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as stack:
            for layer in self.layers:
                stack.enter_context(layer.register_forward_pre_hook(self._before_call))
                stack.enter_context(layer.register_forward_hook(self._after_call))
            with self:
                yield

    def operator(self, name: str, args: tuple[Any, ...]) -> None:
        """An operator is about to run; `inside` is the layer that calls it, if any."""

    def call_starts(self) -> None:
        """A layer is about to run."""

    def call_ends(self, layer: Any, output: Any) -> None:
        """It has run."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _in_backward():
            self.operator(func.overloadpacket.__name__, args)
        return func(*args, **(kwargs or {}))

    def _before_call(self, layer: nn.Module, args: Any) -> None:
        if not _in_backward():
            self.inside = layer
            self.called.add(layer)
            self.call_starts()

    def _after_call(self, layer: nn.Module, args: Any, output: Any) -> None:
        if self.inside is layer:
            self.inside = None
            self.call_ends(layer, output)


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def call_evidence(treatment: Treatment, watch: LayerWatch, what: str) -> Evidence:
    called, total = len(watch.called), len(watch.layers)
    if 0 < called < total:
        note = f"{total - called} of {total} {what} were not called on the first batch."
        treatment.run.recorder.notes.append(note)
    return treatment.saw(f"the model to call its {what}", f"{called} of {total} called", called > 0)
