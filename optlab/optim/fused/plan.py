"""Grouping a parameter group's tensors into kernel launches, and detecting a stale plan.

With thousands of small tensors, Python's work for each one decides the step time. So a step only
compares a few lists with those that the plan was made from.
"""

import copy
import weakref
from collections.abc import Iterator
from itertools import chain, compress
from operator import attrgetter, ne, not_
from typing import Any

import torch
from torch import Tensor

from optlab.optim.dtensors import local
from optlab.optim.fused import shards
from optlab.optim.fused.backends import choose_backend
from optlab.optim.fused.batch import Batch, Call, KernelCall, Kind, Sums
from optlab.optim.fused.format import DTYPES
from optlab.optim.fused.rounding import tensor_key
from optlab.optim.fused.rules import Rule
from optlab.optim.fused.storage import check_allocated, filter_layout

_DTYPE, _GRAD = attrgetter("dtype"), attrgetter("grad")


class GroupTensors:
    """The parameters of a group that have a gradient at this step, and their local tensors."""

    def __init__(self, params: list[Tensor]) -> None:
        self.grads: list[Any] = list(map(_GRAD, params))
        self.positions = [i for i, grad in enumerate(self.grads) if grad is not None]
        self.params = self.weights = params
        if len(self.positions) < len(params):
            self.params = self.weights = [params[i] for i in self.positions]
            self.grads = [self.grads[i] for i in self.positions]
        self.plain = set(map(type, self.params)) <= {Tensor, torch.nn.Parameter}
        if not self.plain:
            self.weights = list(map(local, self.params))
            self.grads = list(map(shards.local_grad, self.params))

    def select(self, members: list[int]) -> "GroupTensors":
        """Some of these tensors, by their indices in `params`."""
        chosen = copy.copy(self)
        for name in ("positions", "params", "weights", "grads"):
            values = getattr(self, name)
            setattr(chosen, name, [values[i] for i in members])
        return chosen

    def signature(self) -> list[list[Any]]:
        """Everything about these tensors that a kernel relies on, but their addresses."""
        readers = (Tensor.numel, Tensor.get_device, _DTYPE)
        both = self.weights, self.grads
        read: list[list[Any]] = [list(map(f, tensors)) for tensors in both for f in readers]
        for tensors in both:
            contiguous = list(map(Tensor.is_contiguous, tensors))
            others = () if all(contiguous) else compress(tensors, map(not_, contiguous))
            read += [contiguous, [(tensor.shape, tensor.stride()) for tensor in others]]
        return [self.positions, list(map(id, self.params)), *read]

    def check_allocated(self) -> None:
        check_allocated(self.weights, "a parameter")
        check_allocated(self.grads, "a gradient")


class _Part:
    """The tensors of one launch, by their positions in `GroupTensors`."""

    def __init__(self, backend: str, batch: Batch, split: shards.Split, staged: bool) -> None:
        self.backend = choose_backend(backend, batch.kind.device)
        self.batch, self.split, self.staged = batch, split, staged
        self.members: list[int] = []
        self._launchers: dict[Rule, KernelCall] = {}

    def run(self, rule: Rule, tensors: GroupTensors, call: Call) -> Sums:
        if rule not in self._launchers:
            self._launchers[rule] = self.backend.prepare(rule, self.batch)
        launch, weights, grads = self._launchers[rule], tensors.weights, tensors.grads
        if len(self.members) < len(weights):
            weights, grads = [weights[i] for i in self.members], [grads[i] for i in self.members]
        if not self.staged:
            return launch(weights, grads, call)
        copy = weights[0].contiguous()
        sums = launch([copy], [grads[0].contiguous()], call)
        if rule.moves and copy is not weights[0]:
            weights[0].copy_(copy)
        return sums


class Plan:
    """The launches of one group. Tensors that no kernel can index go alone, through a copy."""

    def __init__(
        self,
        tensors: GroupTensors,
        states: list[dict[str, Tensor]],
        backend: str,
        *,
        seed: int,
        offset: int,
        rounding: str,
        bits: int,
        stride: int,
    ) -> None:
        parts: dict[Any, _Part] = {}
        self.options: dict[str, Any] = {"seed": seed, "offset": offset, "rounding": rounding}
        self.options.update(bits=bits, stride=stride)
        # State is held weakly, so that offloading it between steps frees its memory.
        self._freed: list[Any] = []
        self._watched: list[Any] = []
        for i, (w, g) in enumerate(zip(tensors.weights, tensors.grads, strict=True)):
            if g.dtype not in DTYPES or g.shape != w.shape or g.device != w.device:
                raise ValueError(
                    f"a {g.dtype} gradient of shape {tuple(g.shape)} on {g.device} does not fit "
                    f"its parameter of shape {tuple(w.shape)} on {w.device}"
                )
            mode = "nearest" if w.dtype == torch.float32 else rounding
            staged, filters = not (w.is_contiguous() and g.is_contiguous()), None
            if staged and stride == 1 and choose_backend(backend, w.device).name != "torch":
                filters = filter_layout(w, g)
                staged = filters is None
            kind = Kind(w.device, w.dtype, g.dtype, mode, bits, stride, filters is not None)
            split = shards.split_of(tensors.params[i])
            name = i if staged else (kind, split)
            if name not in parts:
                parts[name] = _Part(backend, Batch(kind, [], [], []), split, staged)
            part = parts[name]
            part.members.append(i)
            part.batch.sizes.append(w.numel())
            if filters:
                part.batch.filters.append(filters)
            part.batch.keys.append(tensor_key(seed, offset + tensors.positions[i]))
            state = {key: local(t) for key, t in states[i].items()}
            part.batch.states.append(weakref.WeakValueDictionary(state))
            self._watched += [weakref.ref(t, self._freed.append) for t in state.values()]
        self.parts = list(parts.values())
        self._states, self._plain = states, tensors.plain
        self._signature, self._addresses = tensors.signature(), self._state_addresses()
        self._checked = [[-1] * len(tensors.params)] * 2

    def _state_addresses(self) -> list[int]:
        values: Iterator[Tensor] = chain.from_iterable(map(dict.values, self._states))
        return list(map(Tensor.data_ptr, values if self._plain else map(local, values)))

    def fits(self, tensors: GroupTensors) -> bool:
        """Whether the sizes and addresses that the kernels were given are still valid."""
        try:
            return (
                not self._freed
                and tensors.signature() == self._signature
                and self._state_addresses() == self._addresses
            )
        except (RuntimeError, TypeError):
            return False  # A sparse gradient, or non-tensor state: replanning reports it.

    def check_moved(self, tensors: GroupTensors) -> None:
        """Check the storage of the tensors whose address is new. Resizing a storage moves it."""
        named = (tensors.weights, "a parameter"), (tensors.grads, "a gradient")
        for i, (each, what) in enumerate(named):
            addresses = list(map(Tensor.data_ptr, each))
            if addresses != self._checked[i]:
                check_allocated(compress(each, map(ne, addresses, self._checked[i])), what)
                self._checked[i] = addresses
