"""FP8 training of linear layers, with Transformer Engine or torchao."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from optlab.nn import surgery
from optlab.nn.patterns import Patterns
from optlab.nn.surgery import Replacement

_BACKENDS = {
    "te": ("optlab.nn.fp8_te", 'pip install --no-build-isolation "transformer_engine[pytorch]"'),
    "ao": ("optlab.nn.fp8_ao", 'pip install "torch-optlab[ao]"'),
}


def convert_fp8(
    model: nn.Module,
    backend: str = "ao",
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    **options: Any,
) -> Replacement:
    """Make the model's linear layers multiply in FP8, in place. Run it inside `fp8_autocast`.

    The weights stay the same Parameters in the same dtype, so ties survive and no weight memory is
    saved. A layer whose sizes the kernels cannot take is skipped with the reason, on any device.
    The count of tokens need not fit: it is padded with zeros. If no layer fits, this raises.

    | backend | recipe, default first | Other options |
    |---|---|---|
    | ao (torchao) | tensorwise, rowwise, rowwise_with_gw_hp | emulate (default: off CUDA) |
    | te (Transformer Engine) | current, delayed, block, mxfp8 | those of the recipe's class |
    """
    name = backend.removeprefix("fp8-")
    if name not in _BACKENDS:
        raise ValueError(f"backend must be 'ao' or 'te', not {backend!r}")
    path, install = _BACKENDS[name]
    try:
        module = import_module(path)
    except (ImportError, RuntimeError, OSError) as error:  # A half-installed TE raises all three.
        raise ImportError(f"fp8-{name} cannot load ({error}). Install it: {install}") from error
    report: Replacement = module.convert(model, include, exclude, **options)
    if not report.replaced:
        raise ValueError(f"no layer can run in FP8 ({report})")
    return report


def fp8_autocast(model: nn.Module) -> AbstractContextManager[Any]:
    """The context for one forward pass of a converted model. Call backward after leaving it.

    Transformer Engine's layers compute in FP8 only inside it; torchao's need none. It nests with
    torch.autocast, which sets the dtype of everything else. Open a new one for each micro-batch.
    """
    layers = [module for module in model.modules() if hasattr(type(module), "fp8_context")]
    if not layers:
        raise ValueError("model has no FP8 layers; call optlab.nn.convert_fp8 first")
    first: Any = layers[0]
    return first.fp8_context() or nullcontext()


def is_te_module(module: nn.Module) -> bool:
    """Whether a module is Transformer Engine's, without importing that."""
    return any(base.__module__.startswith("transformer_engine.") for base in type(module).__mro__)


def why_not_aligned(layer: nn.Module, multiple: int) -> str | None:
    inputs, outputs = surgery.features(layer)
    if inputs % multiple or outputs % multiple:
        return f"FP8 needs both sizes to be multiples of {multiple}, not {inputs} and {outputs}"
    return None


def on_aligned_rows(forward: Callable[[Tensor], Tensor], x: Tensor, multiple: int) -> Tensor:
    """Pad the tokens to a multiple, which the weight gradient's FP8 matmul needs, and run a layer.

    Rows of zeros change no scale and no gradient. Without them a short last batch would fail.
    """
    rows = x.reshape(-1, x.shape[-1])
    tokens = rows.shape[0]
    if tokens % multiple:
        out = forward(F.pad(rows, (0, 0, 0, -tokens % multiple)))[:tokens]
    else:
        out = forward(rows)
    return out.reshape(*x.shape[:-1], out.shape[-1])
