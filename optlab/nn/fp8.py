"""Training linear layers with FP8 or int8 matmuls, through Transformer Engine or torchao."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from optlab.nn import surgery
from optlab.nn.patterns import Patterns
from optlab.nn.surgery import Replacement

_INSTALL_TE = 'pip install --no-build-isolation "transformer_engine[pytorch]"'
_INSTALL_AO = 'pip install "torch-optlab[ao]"'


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
    | ao | mxfp8 | emulate (default: before Blackwell), wgrad_with_hp |
    | te (Transformer Engine) | current, delayed, block, mxfp8 | those of the recipe's class |
    """
    name = backend.removeprefix("fp8-")
    if name not in ("ao", "te"):
        raise ValueError(f"backend must be 'ao' or 'te', not {backend!r}")
    if name == "ao" and options.get("recipe") == "mxfp8":
        del options["recipe"]
        return _convert("mxfp8-ao", "FP8", model, include, exclude, options)
    return _convert(f"fp8-{name}", "FP8", model, include, exclude, options)


def convert_int8_matmuls(
    model: nn.Module,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    grad_input: bool = True,
    grad_weight: bool = True,
) -> Replacement:
    """Make the model's linear layers multiply in int8 through torchao, in place.

    Each matmul quantizes both operands, with a scale for each row. As with `convert_fp8`, the
    weights stay as they are. `grad_input` and `grad_weight` choose int8 for the backward matmuls.
    """
    options = {"grad_input": grad_input, "grad_weight": grad_weight}
    return _convert("int8-ao", "int8", model, include, exclude, options)


def _convert(
    kind: str, form: str, model: nn.Module, include: Patterns, exclude: Patterns, options: Any
) -> Replacement:
    try:
        module = import_module(f"optlab.nn.{kind.replace('-', '_')}")
    except (ImportError, RuntimeError, OSError) as error:  # A half-installed TE raises all three.
        install = _INSTALL_TE if kind == "fp8-te" else _INSTALL_AO
        raise ImportError(f"{kind} cannot load ({error}). Install it: {install}") from error
    report: Replacement = module.convert(model, include, exclude, **options)
    if not report.replaced:
        raise ValueError(f"no layer can run in {form} ({report})")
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


def has_mxfp8_kernels(device: torch.device) -> bool:
    """Whether torchao has them for a device: Blackwell or newer, with CUDA 12.8."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (10, 0):
        return False
    return tuple(map(int, (torch.version.cuda or "0").split(".")[:2])) >= (12, 8)


def why_not_aligned(layer: nn.Module, multiple: int, form: str = "FP8") -> str | None:
    inputs, outputs = surgery.features(layer)
    if inputs % multiple or outputs % multiple:
        return f"{form} needs both sizes to be multiples of {multiple}, not {inputs} and {outputs}"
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
