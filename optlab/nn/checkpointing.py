"""Activation checkpointing: keep each block's inputs, and run it again in the backward pass."""

import sys
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from optlab.nn.fp8 import is_te_module
from optlab.nn.patterns import checked_patterns, matches
from optlab.nn.roles import find_blocks

Forward = Callable[..., Any]


def checkpoint_blocks(
    model: nn.Module,
    *,
    offload: bool = False,
    every: int = 1,
    blocks: str | Iterable[str] | None = None,
) -> list[str]:
    """Checkpoint the model's repeated blocks in place, and return their names.

    Gradients and the random state equal those of the plain model, under dropout and autocast, and
    running statistics are updated once. Classes, names and `state_dict` keys do not change. Call
    it after swapping layers: blocks that hold Transformer Engine's use its checkpoint function.

    `offload` also moves the kept inputs to pinned host memory, which saves nothing on a CPU.
    `every=2` takes every second block. `blocks` names the modules, in place of `find_blocks`.
    """
    if not isinstance(every, int) or every < 1:
        raise ValueError(f"every must be a positive whole number, not {every!r}")
    chosen = find_blocks(model) if blocks is None else _named_blocks(model, blocks)
    if not chosen:
        raise ValueError("found no repeated blocks to checkpoint; name the modules with `blocks`")
    chosen = chosen[::every]
    for block in chosen:
        inner = block.forward
        if isinstance(inner, partial) and inner.func is _forward:
            inner = inner.args[1]
        uses_te = any(is_te_module(module) for module in block.modules())
        # Replacing forward, not the module, leaves hooks (FSDP2's too) outside the recomputation.
        block.forward = partial(_forward, block, inner, offload, uses_te)
    names = {module: name for name, module in model.named_modules()}
    return [names[block] for block in chosen]


class OffloadInputs(torch.autograd.graph.saved_tensors_hooks):
    """Keeps these tensors in host memory when autograd saves them.

    torch's save_on_cpu would take the weights of a compiled block too, and changes strides, which
    changes the kernels that recompute and so the rounding.
    """

    def __init__(self, inputs: Iterable[Any]) -> None:
        addresses = {x.data_ptr() for x in inputs if _is_activation(x)}

        def pack(x: Tensor) -> tuple[Tensor, torch.device | None]:
            if type(x) is not Tensor or x.is_sparse or x.data_ptr() not in addresses:
                return x.detach(), None
            return to_host(x), x.device

        def unpack(packed: tuple[Tensor, torch.device | None]) -> Tensor:
            x, device = packed
            # Both copies are on one stream, so neither needs the host to wait.
            return x if device is None else x.to(device, non_blocking=x.is_pinned())

        super().__init__(pack, unpack)


def to_host(x: Tensor) -> Tensor:
    """A copy in host memory, which is pinned where the device can then copy without waiting."""
    pinned = x.device.type in ("cuda", "xpu")
    host = torch.empty_like(x, device="cpu", pin_memory=pinned)
    return host.copy_(x.detach(), non_blocking=pinned)


def _is_activation(x: Any) -> bool:
    # Masks and position tables are shared between blocks, and stay on the device regardless.
    return type(x) is Tensor and x.requires_grad and not x.is_sparse and x.numel() > 0


def _named_blocks(model: nn.Module, blocks: str | Iterable[str]) -> list[nn.Module]:
    patterns = checked_patterns(model, "blocks", blocks)
    found: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        inside = any(name.startswith(f"{outer}.") for outer in found)
        container = isinstance(module, nn.ModuleList | nn.ModuleDict)
        if name and matches(name, patterns) and not inside and not container:
            found[name] = module
    return list(found.values())


def _forward(
    block: nn.Module, inner: Forward, offload: bool, uses_te: bool, /, *args: Any, **kwargs: Any
) -> Any:
    if not torch.is_grad_enabled():
        return inner(*args, **kwargs)
    # Tensors given by keyword become positional: only those are saved, and so offloaded.
    values = [*args, *kwargs.values()]
    caches = [value for value in values if _is_cache(value)]
    if caches:
        # Recomputing would append to a Hugging Face key-value cache a second time. In training the
        # model creates one that nothing reads; a cache that is in use needs the plain forward.
        if not block.training or any(cache.get_seq_length() for cache in caches):
            return inner(*args, **kwargs)
        values = [None if _is_cache(value) else value for value in values]
    run = partial(_call, inner, len(args), tuple(kwargs))
    recompute = _recompute_te if uses_te else _recompute
    if offload:
        with OffloadInputs(values):
            return recompute(block, run, values)
    return recompute(block, run, values)


def _is_cache(value: Any) -> bool:
    return hasattr(type(value), "get_seq_length")


def _call(inner: Forward, positional: int, keywords: tuple[str, ...], *values: Any) -> Any:
    return inner(*values[:positional], **dict(zip(keywords, values[positional:], strict=True)))


def _recompute(block: nn.Module, run: Forward, values: list[Any]) -> Any:
    # The compiler moves buffer updates out of the recomputed region by itself.
    if torch.compiler.is_compiling():
        return checkpoint(run, *values, use_reentrant=False)
    return checkpoint(run, *values, use_reentrant=False, context_fn=partial(_contexts, block))


def _recompute_te(block: nn.Module, run: Forward, values: list[Any]) -> Any:
    """Only Transformer Engine's function recomputes inside the FP8 context, with the same scales.

    Its reentrant form is the one that saves its inputs through autograd, as offloading needs. That
    form follows flat tensors only, and drops every gradient unless some input requires one.
    """
    leaves, layout = pytree.tree_flatten(values)
    layouts = []

    def flat(_anchor: Tensor, *leaves: Any) -> tuple[Any, ...]:
        outputs, output_layout = pytree.tree_flatten(run(*pytree.tree_unflatten(leaves, layout)))
        layouts.append(output_layout)
        return tuple(outputs)

    outputs = sys.modules["transformer_engine.pytorch"].checkpoint(
        flat,
        torch.empty(0, requires_grad=True),
        *leaves,
        use_reentrant=True,
        context_fn=partial(_contexts, block),
    )
    return pytree.tree_unflatten(outputs, layouts[0])


def _contexts(block: nn.Module) -> tuple[Any, Any]:
    """Contexts for the first run and the recomputation, which gets throwaway running statistics."""
    before = [
        (module, name, buffer.clone())
        for module in block.modules()
        for name, buffer in module._buffers.items()
        # Statistics and counters are vectors and scalars. Masks and tables are too large to copy.
        if buffer is not None and buffer.ndim <= 1 and module.training
    ]
    return nullcontext(), _RestoredBuffers(before)


class _RestoredBuffers:
    """A class, not a generator, since a retained graph enters it once for each backward pass."""

    def __init__(self, before: list[tuple[nn.Module, str, Tensor]]) -> None:
        self.before = before

    def __enter__(self) -> None:
        self.live = [module._buffers[name] for module, name, _ in self.before]
        for module, name, value in self.before:
            module._buffers[name] = value.clone()

    def __exit__(self, *error: object) -> None:
        for (module, name, _), buffer in zip(self.before, self.live, strict=True):
            module._buffers[name] = buffer
