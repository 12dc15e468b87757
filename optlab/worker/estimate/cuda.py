"""Where CUDA allocates otherwise than a CPU does, and making CPU tensors follow it."""

import importlib
import math
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.backends import cuda as sdp

from optlab.catalog.traits import Trait
from optlab.schema.trial import Cell
from optlab.worker.estimate.calls import OperatorCall
from optlab.worker.estimate.patching import patched
from optlab.worker.estimate.timeline import Block

aten = torch.ops.aten
MIB = 2**20
HALF = (torch.float16, torch.bfloat16)

# From ATen/autocast_mode.h, without the operators that a CPU's autocast also runs in fp32.
FP32_INPUTS = """
    acos asin cosh erfinv exp expm1 log log10 log2 log1p reciprocal rsqrt sinh tan pow.Tensor_Scalar
    pow.Tensor_Tensor pow.Scalar softplus layer_norm native_layer_norm rms_norm group_norm
    frobenius_norm.dim nuclear_norm nuclear_norm.dim cosine_similarity nll_loss dist pdist renorm
    logsumexp upsample_nearest1d _upsample_nearest_exact1d upsample_nearest2d
    _upsample_nearest_exact2d upsample_nearest3d _upsample_nearest_exact3d upsample_linear1d
    upsample_bilinear2d _upsample_bilinear2d_aa upsample_trilinear3d upsample_bicubic2d
    _upsample_bicubic2d_aa
"""
FP32_OUTPUTS = """
    softmax.int log_softmax.int cumprod cumsum linalg_vector_norm linalg_matrix_norm
    linalg_matrix_norm.str_ord sum sum.dim_IntList
"""
_NO_AUTOCAST = DispatchKeySet(DispatchKey.AutocastCPU)


@contextmanager
def like_cuda(cell: Cell, capability: tuple[int, int], real: bool) -> Iterator[None]:
    """With `real`, only what a CPU can also compute is changed."""
    with ExitStack() as stack:
        library = stack.enter_context(torch.library._scoped_library("aten", "IMPL"))
        kernels: dict[str, Any] = {"dropout": _dropout}
        if not real:
            kernels["scaled_dot_product_attention"] = partial(_attention, capability)
            kernels["rms_norm"] = _rms_norm
        with warnings.catch_warnings(action="ignore"):  # of each kernel that is overridden
            for name, kernel in kernels.items():
                library.impl(name, kernel, "AutogradCPU")
            _follow_autocast(library)
        # foreach is the optimizers' default there. It holds a temporary for every tensor at once.
        optimizers = importlib.import_module("torch.optim.optimizer")
        devices = "_get_foreach_kernels_supported_devices"
        stack.enter_context(patched(optimizers, devices, lambda: ["cpu"]))
        if (
            any(Trait.PACKS_WEIGHTS in choice.traits for choice in cell.choices.values())
            and not real
        ):
            # Ours comes first: imported under the library's patch, it would keep that for good.
            for name in ("optlab.nn.bnb_layers", "bitsandbytes.autograd._functions"):
                matmuls = importlib.import_module(name)
                stack.enter_context(patched(matmuls, "MatMul8bitFp", matmuls.MatMul8bitLt))
        yield


def workspace_bytes(capability: tuple[int, int]) -> int:
    """cuBLAS keeps this much for each thread that multiplies, and backward has its own thread."""
    return 32 * MIB if capability >= (9, 0) else 8 * MIB + 128 * 1024


def scratch(call: OperatorCall) -> Block | None:
    """The buffers that a kernel holds only while it runs. cuDNN's are not known."""
    size = _SCRATCH.get(call.func.name())
    return Block(size(*call.args)) if size else None


def _attention_backward_bytes(grad: Any, query: Any, key: Any, *_: Any) -> int:
    """The queries' gradient adds up in fp32. Grouped keys and values get one for each head."""
    batch, heads, tokens, features = query.shape
    sums = 4 * batch * heads * math.ceil(tokens / 128) * 128 * math.ceil(features / 32) * 32
    expanded = 2 * batch * heads * key.shape[2] * features * key.dtype.itemsize
    return sums * (query.dtype in HALF) + expanded * (key.shape[1] != heads)


_SCRATCH: dict[str, Any] = {
    "aten::_scaled_dot_product_flash_attention_backward": _attention_backward_bytes,
    "aten::_scaled_dot_product_efficient_attention_backward": _attention_backward_bytes,
    "aten::_linalg_svd": lambda matrix, *_: matrix.size,
    "aten::linalg_qr": lambda matrix, *_: matrix.size,
    # The whole weight, dequantized, and two fp32 copies of its scales.
    "bitsandbytes::gemm_4bit": lambda x, codes, shape, scales, block_size, *_: (
        math.prod(shape) * x.dtype.itemsize + 8 * math.prod(shape) // block_size
    ),
    # Two fp32 copies, before the columns' codes exist.
    "bitsandbytes::int8_double_quant": lambda x, *_: (8 - 1) * math.prod(x.shape),
    # The product in int32, before it is scaled.
    "bitsandbytes::int8_scaled_mm": lambda x, weight, *_: (
        4 * math.prod(x.shape[:-1]) * weight.shape[0]
    ),
}


def _follow_autocast(library: torch.library.Library) -> None:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    for name in set(registered("AutocastCPU")) - set(registered("AutocastCUDA")):
        if name not in ("aten::cat", "aten::stack", "aten::index_copy"):  # these only promote
            library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
    for names, policy in ((FP32_INPUTS, _with_fp32_inputs), (FP32_OUTPUTS, _with_fp32_output)):
        for name in names.split():
            if f"aten::{name}" in registered("AutocastCUDA"):  # the lists change between releases
                packet, _, overload = name.partition(".")
                func = getattr(getattr(aten, packet), overload or "default")
                library.impl(name, partial(policy, func), "AutocastCPU")


def _with_fp32_inputs(func: Any, *args: Any, **kwargs: Any) -> Any:
    with torch._C._ExcludeDispatchKeyGuard(_NO_AUTOCAST):
        wide = [x.float() if isinstance(x, Tensor) and x.dtype in HALF else x for x in args]
        return func(*wide, **kwargs)


def _with_fp32_output(func: Any, *args: Any, **kwargs: Any) -> Any:
    given = any(isinstance(x, torch.dtype) for x in (*args, *kwargs.values()))
    with torch._C._ExcludeDispatchKeyGuard(_NO_AUTOCAST):
        if args[0].dtype in HALF and not given:
            kwargs["dtype"] = torch.float32
        return func(*args, **kwargs)


def _dropout(x: Tensor, p: float, train: bool) -> Tensor:
    """The fused kernel keeps a mask of bytes, where a CPU keeps one of floats."""
    if train and 0 < p < 1:
        return aten.native_dropout(x, p, train)[0]
    return aten.dropout.default.decompose(x, p, train)


class _FusedRMSNorm(torch.autograd.Function):
    """Keeps its input and a number for each row, where a CPU keeps every intermediate."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, dims: int) -> Tensor:
        x = x.contiguous()
        ctx.save_for_backward(x, weight, x.new_empty(x.shape[:-dims], dtype=torch.float32))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.saved_tensors, ctx.needs_input_grad, strict=True)
        return tuple(torch.empty_like(x) if needed else None for x, needed in pairs)


def _rms_norm(x: Tensor, shape: list[int], weight: Any = None, eps: Any = None) -> Tensor:
    if weight is not None and weight.dtype != x.dtype:
        return aten.rms_norm.default.decompose(x, shape, weight, eps)
    return _FusedRMSNorm.apply(x, weight, len(shape))


def _attention(
    capability: tuple[int, int],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    **options: Any,
) -> Tensor:
    """CUDA's choice: flash, else memory-efficient, else math, which stores all the scores."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill_(mask.logical_not(), -math.inf)
    fused, features = query.ndim == 4, query.shape[-1]
    flash = fused and query.dtype in HALF and capability >= (8, 0) and features <= 256
    if flash and sdp.flash_sdp_enabled() and mask is None and features == value.shape[-1]:
        return aten._scaled_dot_product_flash_attention(query, key, value, dropout, causal)[0]
    dtypes = (torch.float32, *HALF) if capability >= (8, 0) else (torch.float32, torch.float16)
    efficient = fused and query.dtype in dtypes and query.shape[1] == key.shape[1]
    efficient = efficient and features * query.element_size() % 16 == 0
    # cuDNN's kernel runs only when it is asked for, and keeps the same tensors.
    forced = flash and sdp.cudnn_sdp_enabled() and not sdp.math_sdp_enabled()
    if (efficient and sdp.mem_efficient_sdp_enabled()) or forced:
        bias = None if mask is None else mask.expand(*query.shape[:-1], key.shape[2])
        trains = torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value))
        kernel = aten._scaled_dot_product_efficient_attention
        return kernel(query, key, value, bias, trains, dropout, causal)[0]
    if not sdp.math_sdp_enabled():
        raise RuntimeError("No available kernel")
    kernel = aten._scaled_dot_product_attention_math
    return kernel(query, key, value, mask, dropout, causal, **options)[0]
