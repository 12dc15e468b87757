"""The state of a trial, which treatments modify while it is built."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optlab.catalog.traits import Trait
from optlab.optim.groups import ParamGroup
from optlab.worker.meters.devices import Device
from optlab.worker.meters.matmuls import MatmulWatch
from optlab.worker.process.recorder import TrialContext
from optlab.worker.train.feed import Feed
from optlab.worker.train.updater import StandardUpdater, Updater
from optlab.workloads.images import StoredImages, with_stored_images
from optlab.workloads.loaders import without_loaders
from optlab.workloads.workload import Workload

if TYPE_CHECKING:
    from optlab.worker.treatments.base import Treatment


class ModelWithLoss(nn.Module):
    """A model and a function of it as one module, which is what gets compiled and distributed."""

    def __init__(self, model: nn.Module, function: Callable[[Any, Any], Tensor]) -> None:
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, batch: Any, function: Callable[[Any, Any], Any] | None = None) -> Any:
        return (function or self.function)(self.model, batch)


class Run:
    """Treatments change these fields, each at its axis's place in the build order."""

    make_groups: Callable[[], list[ParamGroup]]
    make_optimizer: Callable[[Any], Optimizer]
    """Both are set by the optimizer's treatment."""
    updater: Updater
    matmuls: MatmulWatch
    """What ran in the eager dry run."""
    flops_per_value = 0.0
    """Its FLOPs, with the backward pass's, for each value in the batch."""
    eager_output: Tensor
    """The objective's value on the first batch in that dry run."""
    initial_weights: dict[str, Any] | None = None
    """Weights of `train.init_from` that wait for the model's swapped layers and adapters."""
    updating = False
    """The weights or the optimizer's state are partway through a change, and unfit to save."""

    def __init__(self, context: TrialContext, workload: Workload) -> None:
        self.context = context
        self.cell = context.trial.cell
        self.device = context.device
        self.recorder = context.recorder
        self.ranks = context.ranks
        workload = without_loaders(workload, context.trial.seed)
        self.workload = workload if self.device.type == "cpu" else with_stored_images(workload)
        self.feed = Feed(self.workload, self.cell.train, context.trial.seed, context.ranks)
        self.trains = Trait.TRAINS in self.cell.measure.traits
        self.objective = ModelWithLoss(workload.model, workload.loss)
        self.forward: Callable[..., Any] = self.objective
        """What a step calls: the objective, or a distributed wrapper of it."""
        self.weight_dtype = torch.float32
        self.casts: dict[tuple[str, torch.dtype, torch.dtype], bool] = {}
        """Whether a batch's tensor is cast, by its path, its dtype and the weights' dtype."""
        self.uncast: dict[str, Tensor] = {}
        """The model's tensors of other dtypes, until a dry run has shown that they can stay so."""
        self.autocast_dtype: torch.dtype | None = None
        self.waiting_weights: set[int] = set()
        """The ids of the parameters that are still in host memory."""
        self.build_peaks: dict[str, int] = {}
        self.other_processes_bytes = Device(self.device).bytes_of_other_processes()
        self.eager_samples = self.cell.train.batch_size
        """How many samples of the first batch our eager passes take: fewer if all did not fit."""
        self.make_updater: Callable[[Run], Updater] = StandardUpdater
        self.treatments: dict[str, Treatment] = {}

    @property
    def model(self) -> nn.Module:
        return self.objective.model

    def has(self, trait: Trait) -> bool:
        """Whether any of the cell's techniques has a trait."""
        return any(trait in choice.traits for choice in self.cell.choices.values())

    def entering(self, hook: str, *args: Any) -> AbstractContextManager[Any]:
        """Enter the context that each treatment gives for a hook, in the build order."""
        with ExitStack() as stack:
            for treatment in self.treatments.values():
                if (context := getattr(treatment, hook)(*args)) is not None:
                    stack.enter_context(context)
            return stack.pop_all()

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        """Run without the compiler, so that passes outside the timed steps compile nothing."""
        with torch.compiler.set_stance("force_eager"):
            yield

    def place(self, batch: Any) -> Any:
        """A batch on the device, with those of its tensors cast that `casts` names."""
        if (device := Device(self.device)).has_streams:
            batch = _uploaded(batch, device)
        return map_tensors(self._place, batch, lambda other: other.to(self.device))

    def _place(self, path: str, tensor: Tensor) -> Tensor:
        if tensor.dtype == torch.uint8 and isinstance(images := self.workload.train, StoredImages):
            tensor = images.standardized(tensor.to(self.device))
        dtypes = (tensor.dtype, self.weight_dtype)
        if (cast := self.casts.get((path, *dtypes))) is None:  # such as an item of a longer list
            cast = any(chosen for key, chosen in self.casts.items() if key[1:] == dtypes)
        dtype = self.weight_dtype if cast else None
        return tensor.to(self.device, dtype)


def _uploaded(batch: Any, device: Device) -> Any:
    tensors: list[Tensor] = []

    def collect(path: str, tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect, batch)
    uploaded = iter(device.upload(tensors))
    return map_tensors(lambda path, tensor: next(uploaded), batch)


def map_tensors(
    function: Callable[[str, Tensor], Tensor],
    batch: Any,
    movable: Callable[[Any], Any] = lambda other: other,
    path: str = "",
) -> Any:
    """`function` gets each tensor and its path, such as "[0]". `movable` gets others with `to`."""
    if isinstance(batch, Tensor):
        return function(path, batch)
    if isinstance(batch, Mapping):
        mapped = {k: map_tensors(function, x, movable, f"{path}[{k!r}]") for k, x in batch.items()}
        return mapped if isinstance(batch, dict) else type(batch)(mapped)  # type: ignore[call-arg]
    if isinstance(batch, list | tuple):
        items = [map_tensors(function, x, movable, f"{path}[{i}]") for i, x in enumerate(batch)]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return movable(batch) if hasattr(batch, "to") else batch
