"""Monkey-patch torch's optimizers and layers, for code that you cannot or would rather not edit.

The constructors are patched, and not the names: `from torch.optim import AdamW` may have run long
before, and `torch.nn.Linear` stays the class that it was for `isinstance`, subclasses and pickle.
"""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch import nn

from optlab.nn import surgery
from optlab.nn.replace import EMBEDDING_KINDS, LINEAR_KINDS, convert_embedding, convert_linear
from optlab.optim.substitutes import FAMILIES, initialize_as_substitute

Constructor = Callable[..., None]

_KINDS = {"optimizers": ("plain", *FAMILIES), "linear": LINEAR_KINDS, "embedding": EMBEDDING_KINDS}
_OPTIMIZERS = tuple(FAMILIES["8bit"])

# The open contexts, innermost last, and the constructors that the outermost one found.
_contexts: list[dict[str, str]] = []
_originals: dict[Any, Constructor] = {}
_lock = threading.Lock()


@contextmanager
def inject(
    optimizers: str | None = None, linear: str | None = None, embedding: str | None = None
) -> Iterator[None]:
    """Inside this context, code that builds torch's optimizers or layers gets another kind.

    What was built stays as it is afterwards. Subclasses are left alone. A nested context inherits
    the arguments that it leaves out, and `"plain"` switches one off. All threads are affected.

    Args:
        optimizers: `"8bit"` or `"dadapt"`, for Adam, AdamW, SGD and Adagrad.
        linear: `"int8"`, `"nf4"`, `"bitnet"` or `"qat-int8"`, for `torch.nn.Linear`.
        embedding: `"bnb-embedding"`, for `torch.nn.Embedding`.

    Example:
        >>> with inject(linear="bitnet"):
        ...     type(torch.nn.Linear(4, 4)).__name__
        'BitLinear'
    """
    asked = {"optimizers": optimizers, "linear": linear, "embedding": embedding}
    context = {name: kind for name, kind in asked.items() if kind is not None}
    for name, kind in context.items():
        if kind not in _KINDS[name]:
            raise ValueError(f"{name} must be one of {', '.join(_KINDS[name])}, not {kind!r}")
    with _lock:
        if not _contexts:
            _patch()
        _contexts.append(context)
    try:
        yield
    finally:
        with _lock:
            # By identity: threads and generators need not close their contexts in order.
            _contexts[:] = [other for other in _contexts if other is not context]
            if not _contexts:
                for cls, original in _originals.items():
                    cls.__init__ = original
                _originals.clear()


def _kind(name: str) -> str:
    return next((context[name] for context in _contexts[::-1] if name in context), "plain")


def _patch() -> None:
    builders: dict[Any, Callable[..., None]] = {
        **dict.fromkeys(_OPTIMIZERS, _build_optimizer),
        nn.Linear: _build_linear,
        nn.Embedding: _build_embedding,
        nn.TransformerEncoderLayer: _build_encoder_layer,
    }
    for cls, builder in builders.items():
        _originals[cls] = original = cls.__init__
        cls.__init__ = wraps(original)(_constructor(builder, cls, original))


def _constructor(builder: Callable[..., None], cls: Any, original: Constructor) -> Constructor:
    def __init__(*args: Any, **kwargs: Any) -> None:
        builder(cls, original, inspect.signature(original).bind(*args, **kwargs))

    return __init__


def _build_optimizer(cls: Any, original: Constructor, call: inspect.BoundArguments) -> None:
    optimizer, family = call.args[0], _kind("optimizers")
    if family != "plain" and type(optimizer) is cls:
        if initialize_as_substitute(optimizer, family, call):
            return
    # AdamW's constructor calls Adam's, so warn only for the nearest base class.
    elif family != "plain" and cls is next(b for b in type(optimizer).__mro__ if b in _OPTIMIZERS):
        warnings.warn(
            f"optlab.inject: {type(optimizer).__name__} is a subclass of {cls.__name__} with "
            "behaviour of its own, so it is not replaced.",
            stacklevel=3,
        )
    original(*call.args, **call.kwargs)


def _build_linear(cls: Any, original: Constructor, call: inspect.BoundArguments) -> None:
    original(*call.args, **call.kwargs)
    layer, kind = call.args[0], _kind("linear")
    if type(layer) is not cls or kind == "plain":
        return
    if kind == "nf4":
        from optlab.nn.bnb_layers import NF4Linear

        # The model's code has yet to initialise, load or tie this weight, which needs floats.
        layer.weight.requires_grad_(False)
        layer.__class__ = NF4Linear
        layer.forward = partial(_pack_and_forward, layer)
    else:
        _convert_in_place(layer, convert_linear, kind)


def _pack_and_forward(layer: Any, *args: Any, **kwargs: Any) -> Any:
    del layer.forward
    layer.__class__ = nn.Linear
    if layer.weight.requires_grad:
        warnings.warn(
            "optlab.inject: a linear layer stays plain, because its weight was tied to a trainable "
            "one or unfrozen, and nf4 weights cannot train.",
            stacklevel=1,
        )
    else:
        # The packed weight must be usable in training, even if an evaluation comes first.
        with torch.inference_mode(False):
            _convert_in_place(layer, convert_linear, "nf4")
    return layer.forward(*args, **kwargs)


def _build_embedding(cls: Any, original: Constructor, call: inspect.BoundArguments) -> None:
    original(*call.args, **call.kwargs)
    layer, kind = call.args[0], _kind("embedding")
    if type(layer) is cls and kind != "plain":
        _convert_in_place(layer, convert_embedding, kind)


def _build_encoder_layer(cls: Any, original: Constructor, call: inspect.BoundArguments) -> None:
    original(*call.args, **call.kwargs)
    if _kind("linear") != "plain":
        surgery.disable_fast_paths(call.args[0], ["linear1", "linear2"])


def _convert_in_place(
    layer: nn.Module, convert: Callable[[nn.Module, str], nn.Module], kind: str
) -> None:
    """Turn a layer into its replacement in place, by taking over its class and state."""
    new = convert(layer, kind)
    cls, state = type(new), {**vars(layer), **vars(new)}
    if getattr(new.weight, "module", None) is new:
        new.weight.module = layer  # type: ignore[union-attr]
    # Delete it first, or its finalizer would unregister what the layer registers next.
    del new
    layer.__class__ = cls
    layer.__setstate__(state)
