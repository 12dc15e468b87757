"""What a trial trains: a model, its loss and its data."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, default_collate


@dataclass(frozen=True)
class Workload:
    """A model, its loss and its data. Build it on the CPU in fp32; the harness casts and moves it.

    A batch is what a DataLoader would collate, on the device. Its tensors keep their dtypes,
    except those that the loss cannot run without having in the weights' dtype. Each module keeps
    its train or eval mode.
    """

    model: nn.Module
    loss: Callable[[Any, Any], Tensor]
    """Takes `(model, batch)`, and returns the batch's mean loss."""
    train: Dataset[Any] | DataLoader[Any]
    """A DataLoader keeps its sampler, collate function and workers. The suite sets batch sizes."""
    val: Dataset[Any] | DataLoader[Any]
    _: KW_ONLY
    count: Callable[[Any], int] | None = None
    """How many items the loss of a batch is the mean of, where that is not its number of samples.

    It gets the batch before it moves to the device. Micro-batches and validation batches are
    weighted by it, so that padding does not change the result.
    """
    tokens: int | Callable[[Any], int] | None = None
    """The tokens in one sample, or a function that counts those of a batch, for tokens a second."""
    metrics: Callable[[Any, Any], Mapping[str, Tensor]] | None = None
    """Takes `(model, batch)`, and returns further means to report, such as accuracy."""
    perplexity: bool = False
    """The loss is a cross-entropy per token, so report its exponential too."""
    predict: Callable[[Any, Any], Tensor] | None = None
    """Takes `(model, batch)`, and returns the output that `measure: inference` times and checks."""
    collate: Callable[[list[Any]], Any] | None = None
    """Joins samples into a batch, in place of torch's default."""
    blocks: Sequence[nn.Module] | None = None
    """The modules to checkpoint and shard; by default the model's repeated blocks."""

    def __post_init__(self) -> None:
        if not isinstance(self.model, nn.Module):
            raise TypeError(f"Workload.model must be an nn.Module, not {type(self.model).__name__}")
        if not callable(self.loss):
            raise TypeError("Workload.loss must be a function of (model, batch)")
        for name in ("count", "metrics", "predict", "collate"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"Workload.{name} must be a function, not {type(value).__name__}")
        if isinstance(self.blocks, Iterator):  # such as model.children(), which one reader empties
            object.__setattr__(self, "blocks", list(self.blocks))
        for name in ("train", "val"):
            data = getattr(self, name)
            if isinstance(data, DataLoader):
                self._check_loader(name, data)
                data = data.dataset
            if isinstance(data, IterableDataset):
                continue
            if not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
                raise TypeError(
                    f"Workload.{name} must be a dataset or a DataLoader, not {type(data).__name__}"
                )
            if len(data) == 0:
                raise ValueError(f"Workload.{name} is empty")

    def _check_loader(self, name: str, loader: DataLoader[Any]) -> None:
        if type(loader).__iter__ is not DataLoader.__iter__:
            raise TypeError(
                f"Workload.{name} is a {type(loader).__name__}, whose own __iter__ a trial would "
                "not call. Give a plain DataLoader, and do that work in its collate_fn."
            )
        if loader.batch_sampler is None:
            raise ValueError(
                f"Workload.{name} has batch_size=None, and a suite makes its batches from "
                "samples. Give the DataLoader a batch_size or a batch_sampler."
            )
        if self.collate and loader.collate_fn not in (default_collate, self.collate):
            raise ValueError(
                f"Workload.{name} has a collate_fn, and Workload.collate is set too. Drop either."
            )
