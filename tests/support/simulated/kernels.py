"""The simulated device's operators: the CPU's kernels, with a GPU's device checks and waits."""

from contextlib import contextmanager
from functools import cache, partial

import torch
from support.simulated.memory import CPU_KERNEL, NAME, follow, to_device, to_host
from support.simulated.runtime import state, wait
from torch import Tensor

aten = torch.ops.aten
_has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key

_OWN_KERNELS = ("copy_", "convolution", "convolution_backward")
"""torch leaves these to each back end, though the CPU has no kernel under their names."""
_METADATA_ONLY = ("set_", "_unsafe_view", "is_set_to")
_INDEXING = ("index", "index_put_", "_index_put_impl_")
"""These take indices from the host."""
_READ_RESULTS = ("_linalg_svd", "_linalg_eigh", "_unique", "_assert_scalar", "histc")
"""They wait on CUDA, as do the operators that torch tags as depending on data."""
_READING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_TF32_FLAGS = {
    **dict.fromkeys(("mm", "addmm", "bmm"), torch.backends.cuda.matmul),
    "convolution": torch.backends.cudnn.conv,
}
_NOT_ON_MPS = ("bitsandbytes::optimizer_update_8bit_blockwise",)

_LOWERED = {
    *("linear", "matmul", "mm", "bmm", "addmm", "addbmm", "baddbmm", "_addmm_activation"),
    *("conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d"),
    *("_convolution", "conv_tbc", "linalg_vecdot", "prelu", "mkldnn_rnn_layer"),
    *("scaled_dot_product_attention", "_native_multi_head_attention"),
}
_PROMOTED = {"cat", "stack", "index_copy"}
"""Autocast follows the CPU's policy, so that losses compare. Its other operators run in fp32."""


def mapped(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [mapped(function, each) for each in value]
    return value


def operator_named(full_name):
    namespace, _, rest = full_name.partition("::")
    name, _, overload = rest.partition(".")
    return getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")


def _result(tensor):
    if state.mps and tensor.dtype in (torch.float64, torch.complex128):
        raise TypeError(f"the MPS framework doesn't support {tensor.dtype}")
    return to_device(tensor)


def _as_tf32(tensor):
    """With the 10 bits of mantissa that a tensor core reads."""
    is_fp32 = tensor.dtype == torch.float32
    return (tensor.view(torch.int32) & -(2**13)).view(torch.float32) if is_fp32 else tensor


def _copy(target, source, non_blocking=False):
    """A blocking copy in either direction drains a GPU's queue."""
    if target.is_cpu != source.is_cpu and not non_blocking and target.numel():
        wait("download" if target.is_cpu else "upload")
    views = [each if each.is_cpu else to_host(each) for each in (target, source)]
    views[0].copy_(views[1])
    return target


@cache
def _kernel(full_name):
    op = operator_named(full_name)
    name, schema = op.overloadpacket.__name__, op._schema
    if name == "copy_":
        return _copy
    if op.is_view or name in _METADATA_ONLY:
        return partial(op.redispatch, CPU_KERNEL)
    indexes = name in _INDEXING
    reads = not indexes and (name in _READ_RESULTS or not _READING_TAGS.isdisjoint(op.tags))
    tensors = [i for i, each in enumerate(schema.arguments) if str(each.type) == "Tensor"]
    written = [(i, each) for i, each in enumerate(schema.arguments) if each.alias_info]
    resizable = [(i, each.name) for i, each in written if each.kwarg_only or "resize" in name]
    returned = [
        next(
            (i, each.name) for i, each in written if each.alias_info.before_set == alias.before_set
        )
        for result in schema.returns
        if (alias := result.alias_info)
    ]

    def hosted(tensor):
        if not tensor.is_cpu:
            return to_host(tensor)
        if tensor.dim() and not indexes and not name.startswith("_foreach_addc"):
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but {op} got {NAME}:0 and cpu"
            )
        return tensor

    def kernel(*args, **kwargs):
        if reads:
            wait(name)
        elif indexes:
            _wait_for_indices(name, args[1])
        views = mapped(hosted, args)
        named = {key: "cpu" if key == "device" else mapped(hosted, x) for key, x in kwargs.items()}
        if name in _TF32_FLAGS and _TF32_FLAGS[name].fp32_precision == "tf32":
            views = mapped(_as_tf32, views)
        elif name == "sum" and kwargs.get("dtype") == torch.int64 != args[0].dtype:
            to_device(views[0].long())  # CUDA widens the whole tensor first
        # A number that stood for a tensor arrives as a number again, and fits another overload.
        exact = all(isinstance(views[i], Tensor) for i in tensors if i < len(views))
        output = (op if exact else op.overloadpacket)(*views, **named)
        for i, key in resizable:
            given, view = (kwargs[key], named[key]) if key in kwargs else (args[i], views[i])
            if isinstance(given, Tensor):
                follow(given, view)
        if returned:
            given = [kwargs[key] if key in kwargs else args[i] for i, key in returned]
            return given[0] if len(given) == 1 else tuple(given)
        results = mapped(_result, output) if schema.returns else None
        return tuple(results) if len(schema.returns) > 1 else results

    return kernel


def _wait_for_indices(name, indices):
    for index in indices:
        if index is not None and index.is_cpu and index.dim():
            wait("upload")
        elif index is not None and index.dtype == torch.bool:
            wait(name)  # for the number of places that the mask selects


@torch.compiler.disable  # or dynamo would trace the kernels themselves, after a graph break
def _run(full_name, *args, **kwargs):
    if state.mps and full_name in _NOT_ON_MPS:
        raise NotImplementedError(f"{full_name} is not implemented for the MPS device")
    return _kernel(full_name)(*args, **kwargs)


def _autocast(full_name, *args, **kwargs):
    op = operator_named(full_name)
    lowered = op.overloadpacket.__name__ in _LOWERED
    dtype = torch.get_autocast_dtype(NAME) if lowered else torch.float32

    def cast(x):
        eligible = x.device.type == NAME and x.is_floating_point() and x.dtype != torch.float64
        return x.to(dtype) if eligible else x

    key = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastPrivateUse1)
    with torch._C._ExcludeDispatchKeyGuard(key):
        return op(*mapped(cast, args), **{name: mapped(cast, x) for name, x in kwargs.items()})


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, **more):
    """One fused kernel where the CPU has one, as on a GPU. MPS trains through the math kernel."""
    fused = query.dim() == 4 and query.shape[:2] == key.shape[:2] and key.shape == value.shape
    if fused and attn_mask is None and not dropout_p and not state.mps:
        flash = aten._scaled_dot_product_flash_attention_for_cpu
        return flash(query, key, value, 0.0, is_causal, scale=more.get("scale"))[0]
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    return aten.scaled_dot_product_attention.default.decompose(*arguments, **more)


def _can_share_data(first, second):
    """`param.data = moved` works between the CPU and a GPU, and keeps tied weights tied."""
    plain = all(
        each.layout == torch.strided
        and not each.is_meta
        and not torch._C._dispatch_keys(each).has(torch._C.DispatchKey.Python)
        for each in (first, second)
    )
    return plain or aten._has_compatible_shallow_copy_type.default.decompose(first, second)


def register():
    """Returns the libraries, which must be kept."""
    library, everything = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    quantized = torch.library.Library("bitsandbytes", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "bitsandbytes":  # each is one kernel on a GPU
            quantized.impl(name, partial(_run, full_name), "PrivateUse1")
        if namespace != "aten":
            continue
        # A foreach operator would otherwise loop over its tensors, which only takes longer.
        own = name in _OWN_KERNELS or (name.startswith("_foreach_") and "copy" not in name)
        if (own or _has_kernel(full_name, "CPU")) and not _has_kernel(
            full_name, "CompositeImplicitAutograd"
        ):
            library.impl(name, partial(_run, full_name), "PrivateUse1")
        if _has_kernel(full_name, "AutocastCPU") and name not in _PROMOTED:
            library.impl(name, partial(_autocast, full_name), "AutocastPrivateUse1")
    library.impl("scaled_dot_product_attention", _attention, "AutogradPrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        library.impl("_has_compatible_shallow_copy_type", _can_share_data, key)
    return library, everything, quantized


def _linear(x, weight, bias=None):
    return to_device(aten.linear(*mapped(to_host, [x, weight, bias])))


def _linear_backward(x, gradient, weight, wanted):
    x, gradient, weight = mapped(to_host, [x, gradient, weight])
    rows = gradient.reshape(-1, weight.shape[0])
    return (
        to_device(gradient @ weight) if wanted[0] else None,
        to_device(rows.T @ x.reshape(-1, weight.shape[1])) if wanted[1] else None,
        to_device(rows.sum(0)) if wanted[2] else None,
    )


@contextmanager
def as_mps():
    """As on Apple's GPUs: `linear` is one kernel, with no `mm` inside, and there is no float64."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("linear", _linear, "PrivateUse1")
        library.impl("linear_backward", _linear_backward, "PrivateUse1")
        state.mps = True
        try:
            yield
        finally:
            state.mps = False
