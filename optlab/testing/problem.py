"""The small quadratic problem that the conformance checks train, and what they read from it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from optlab.testing.capabilities import Capabilities

Factory = Callable[..., Optimizer]
Shape = tuple[int, ...]

# Past the steps in which RAdam and its relatives do not move yet.
STEPS = 8


class ConformanceError(AssertionError):
    """An optimizer does not do what its capabilities declare."""


def require(condition: object, failure: str) -> None:
    if not condition:
        raise ConformanceError(failure)


class Problem:
    """Seeded parameters, each pulled towards its own nearby target.

    The first matrix is large enough for libraries that quantize only from 4096 elements. Most of
    the way to a target has rank one, so that low-rank optimizers can descend too.
    """

    optimizer: Any
    refused = False

    def __init__(self, capabilities: Capabilities, shapes: Sequence[Shape] | None = None) -> None:
        if shapes is None:
            shapes = [(72, 64), (12, 20), (20,) if capabilities.vectors else (9, 9)]
        self.capabilities = capabilities
        self.params: list[Tensor] = []
        self.targets: list[Tensor] = []
        generator = torch.Generator().manual_seed(0)
        for shape in shapes:
            start = 0.1 * torch.randn(shape, generator=generator)
            pattern = torch.randn(shape[-1], generator=generator)
            offset = 0.05 * pattern + 0.02 * torch.randn(shape, generator=generator)
            self.params.append(nn.Parameter(start.to(capabilities.device, capabilities.dtype)))
            self.targets.append((start + offset).to(capabilities.device))

    def build(
        self, factory: Factory, groups: list[dict[str, Any]] | None = None, seed: int = 0
    ) -> "Problem":
        torch.manual_seed(seed)
        self.starts = [param.detach().float().clone() for param in self.params]
        self.optimizer = factory(groups or [{"params": list(self.params)}])
        if callable(getattr(self.optimizer, "train", None)):
            self.optimizer.train()
        return self

    def loss(self, without: Sequence[int] = ()) -> Tensor:
        terms = [
            (param.float() - target).square().sum() / 2
            for index, (param, target) in enumerate(zip(self.params, self.targets, strict=True))
            if index not in without
        ]
        return torch.stack([term.to(terms[0].device) for term in terms]).sum()

    def backward(
        self, without: Sequence[int] = (), change: Callable[[Tensor], Tensor] = lambda loss: loss
    ) -> Tensor:
        self.optimizer.zero_grad()
        loss = change(self.loss(without))
        getattr(self.optimizer, "backward", Tensor.backward)(loss)
        return loss

    def train(self, steps: int, *, without: Sequence[int] = (), scheduler: Any = None) -> None:
        for _ in range(steps):
            self.backward(without)
            self.optimizer.step()
            if scheduler is not None:
                scheduler.step()

    def moves(self, index: int) -> bool:
        """Train until a parameter changes. Some optimizers start with steps too small to show."""
        start = self.params[index].detach().clone()
        for _ in range(self.capabilities.steps):
            self.train(1)
            if not torch.equal(self.params[index], start):
                return bool(self.params[index].isfinite().all())
        return False

    def follows(self, other: "Problem") -> bool:
        """Loose enough for stochastic rounding. A lost or permuted update is off by 1 or more."""
        return all(
            (param.float() - expected.float()).norm() <= 0.5 * (expected.float() - start).norm()
            for start, expected, param in zip(other.starts, other.params, self.params, strict=True)
        )

    def is_finite(self) -> bool:
        return all(param.isfinite().all() for param in self.params)

    @contextmanager
    def may_refuse(self) -> Iterator[None]:
        """Allow an error that names the optimizer's class, if no weight has changed."""
        before = [param.detach().clone() for param in self.params]
        try:
            yield
        except ConformanceError:
            raise
        except Exception as error:
            kinds = [kind for kind in type(self.optimizer).__mro__ if kind is not Optimizer]
            if not any(issubclass(k, Optimizer) and k.__name__ in str(error) for k in kinds):
                raise
            require(identical(self.params, before), f"weights changed before it refused: {error}")
            self.refused = True

    def weights(self) -> list[Tensor]:
        """Copies of the parameters, and of their masters, where small steps show first."""
        return [weight.detach().clone() for weight in (*self.params, *_masters(self.optimizer))]


def identical(first: Sequence[Tensor], second: Sequence[Tensor]) -> bool:
    return len(first) == len(second) and all(map(torch.equal, first, second))


def state_tensors(optimizer: Optimizer) -> dict[str, Tensor]:
    """Every tensor of live state by its path, through wrappers, master copies included."""
    if hasattr(optimizer, "inner_optimizers"):
        inner = [state_tensors(each) for each in optimizer.inner_optimizers()]
        return dict(_tensors({"inner": inner, "master": _masters(optimizer)}, ""))
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return dict(_tensors([optimizer.state.get(param) for param in params], ""))


def state_bytes(optimizer: Optimizer) -> int:
    """Bytes of an optimizer's state, master copies included. Shared storage counts once."""
    storages = [tensor.untyped_storage() for tensor in state_tensors(optimizer).values()]
    return sum({(each.device, each.data_ptr()): each.nbytes() for each in storages}.values())


def _masters(optimizer: Any) -> list[Tensor]:
    return list(optimizer.master_params()) if hasattr(optimizer, "master_params") else []


def _tensors(value: Any, path: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        # A subclass that wraps other tensors (quantized state, DTensor) has no storage of its own.
        names, _ = value.__tensor_flatten__()
        yield from _tensors({name: getattr(value, name) for name in names}, path)
    elif isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(item, f"{path}.{key}" if path else str(key))
