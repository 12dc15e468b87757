"""What the tests of the fused optimizers share."""

import pytest
import torch
from hypothesis import strategies as st
from support.programs import require_program
from torch import nn

from optlab.optim import fused
from optlab.optim.fused.cpu.backend import instruction_sets
from optlab.testing import Capabilities, check_optimizer

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
CPU_BACKENDS = ["cpu-avx512", "cpu-avx2", "cpu-portable"]

#: One of each optimizer, with options under which it moves within a few steps.
SIX = {
    "adamw": (fused.CompactAdamW, {"lr": 1e-2}),
    "lion": (fused.CompactLion, {"lr": 1e-2, "weight_decay": 0.1}),
    "sgd": (fused.CompactSGD, {"lr": 1e-2, "momentum": 0.9, "dampening": 0.1, "weight_decay": 0.1}),
    "prodigy": (fused.FusedProdigy, {"d0": 1e-2, "weight_decay": 0.1}),
    "dadapt": (fused.FusedDAdaptAdam, {"d0": 1e-2, "weight_decay": 0.1}),
    "schedule-free": (fused.FusedScheduleFreeAdamW, {"lr": 1e-2, "weight_decay": 0.1}),
}
#: Those, and the options that reach another rule or another format.
VARIANTS = SIX | {
    "adamw-4bit": (fused.CompactAdamW, {"lr": 1e-2, "state_bits": 4}),
    "lion-4bit": (fused.CompactLion, {"lr": 1e-2, "state_bits": 4}),
    "sgd-plain": (fused.CompactSGD, {"lr": 1e-2, "weight_decay": 0.1}),
    "prodigy-sliced": (fused.FusedProdigy, {"d0": 1e-2, "slice_p": 3, "betas": (0.0, 0.99)}),
}


def require_backend(backend):
    if not backend.startswith("cpu"):
        return
    if not instruction_sets():
        require_program("cc")
    elif backend != "cpu" and backend.removeprefix("cpu-") not in instruction_sets():
        pytest.skip(f"this processor cannot run {backend}")


def build(name, params, **options):
    cls, defaults = VARIANTS[name]
    optimizer = cls(params, **defaults | options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    return optimizer


def laid_out(tensor, layout):
    """The same values, placed differently in memory."""
    if layout == "transposed":
        return tensor.t().contiguous().t()
    if layout == "strided":
        return torch.stack([tensor, tensor], dim=-1)[..., 0]
    if layout == "unaligned":
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)
    return tensor


def parameters(shapes, dtype=torch.float32, layout="contiguous", device="cpu"):
    generator = torch.Generator().manual_seed(0)
    values = [torch.randn(shape, generator=generator).to(device, dtype) for shape in shapes]
    return [nn.Parameter(laid_out(value, layout)) for value in values]


def set_gradients(params, step, layout="contiguous", scale=1.0):
    """Gradients with a lasting direction, four decades of sizes and some exact zeros."""
    generator = torch.Generator().manual_seed(step + 1)
    for param in params:
        size = torch.logspace(-4, 0, param.numel()) * (torch.arange(param.numel()) % 7 != 3)
        grad = (torch.randn(param.shape, generator=generator) + 1) * size.view(param.shape)
        param.grad = laid_out(grad.to(param) * scale, layout)


def train(optimizer, params, steps, layout="contiguous", **arguments):
    for step in steps:
        set_gradients(params, step, layout)
        optimizer.step(**arguments)


def snapshot(optimizer):
    """Copies of the weights, the state and the numbers that groups share."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    found = {f"weights {i}": param for i, param in enumerate(params)}
    for i, param in enumerate(params):
        found |= {f"{key} {i}": value for key, value in optimizer.state.get(param, {}).items()}
    for key in {"d", "k", "weight_sum"} & set(optimizer.param_groups[0]):
        found[key] = torch.as_tensor(optimizer.param_groups[0][key], dtype=torch.float64)
    return {key: value.detach().to("cpu", copy=True).contiguous() for key, value in found.items()}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_agrees(name, actual, expected):
    """Bit for bit, unless d is involved: back ends add up its sums in different orders."""
    if not name.startswith(("prodigy", "dadapt")):
        return assert_identical(actual, expected)
    assert actual.keys() == expected.keys()
    for key, value in expected.items():
        if value.is_floating_point() and value.numel():
            tolerance = max(torch.finfo(value.dtype).eps, 1e-4) * value.abs().max().item()
            torch.testing.assert_close(actual[key], value, rtol=0, atol=tolerance, msg=key)


def outcome(name, backend, shapes, dtype, rounding, layout="contiguous", steps=3, device="cpu"):
    params = parameters(shapes, dtype, layout, device)
    optimizer = build(name, params, backend=backend, rounding=rounding)
    train(optimizer, params, range(steps), layout)
    return snapshot(optimizer)


#: Filters that cross chunks, fill tiles or do not, and have one to three spatial dimensions.
FILTERS = [(30, 77, 3, 3), (3, 40, 16, 16), (5, 3, 7, 7), (4, 16, 2), (2, 9, 3, 2, 3), (6, 8, 1, 1)]


def filter_outcome(name, backend, dtype, weights, grads, shapes=FILTERS):
    """Two steps, with the `weights` and the `grads` channels-last where those are true."""

    def channels_last(tensor):
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)

    params = parameters(shapes, dtype)
    for param in params if weights else ():
        param.data = channels_last(param.data)
    optimizer = build(name, params, backend=backend, rounding="correction")
    for step, rounding in enumerate(["correction", "stochastic"]):
        optimizer.param_groups[0]["rounding"] = rounding
        set_gradients(params, step)
        for param in params if grads else ():
            param.grad = channels_last(param.grad)
        optimizer.step()
    return snapshot(optimizer)


def with_extreme_gradients(name, backend):
    """A block each: one huge gradient, only huge ones, a huge one alone, tiny ones, and none."""
    (param,) = params = parameters([(5, 128)])
    optimizer = build(name, params, backend=backend, weight_decay=0)
    for step in range(4):
        set_gradients(params, step)
        param.grad[2] = 0
        param.grad[3] *= 1e-20
        param.grad[4, :64] *= step == 0
        if step == 1:
            param.grad[0, 5], param.grad[1], param.grad[2, 7] = -1e25, 4e20, torch.finfo().max
        optimizer.step()
    return snapshot(optimizer)


def cases(lengths, most):
    """The arguments of `outcome`, with lengths at the edges of vectors, blocks and tiles."""
    length = st.sampled_from(lengths) | st.integers(0, 300)
    shape = st.tuples(length) | st.tuples(st.integers(0, 20), st.integers(1, 20)) | st.just(())
    return st.fixed_dictionaries(
        {
            "shapes": st.lists(shape, min_size=1, max_size=most),
            "dtype": st.sampled_from(DTYPES),
            "rounding": st.sampled_from(["stochastic", "correction", "nearest"]),
            "layout": st.sampled_from(["contiguous", "transposed", "strided", "unaligned"]),
        }
    )


BYTES = {"adamw": 2.06, "lion": 1.03, "sgd": 1.03, "prodigy": 16, "dadapt": 12, "schedule-free": 8}
BYTES |= {"adamw-4bit": 1.06, "lion-4bit": 0.53, "sgd-plain": 0, "prodigy-sliced": 4 + 8 / 3}


def conform(name, backend, dtype, device="cpu"):
    invalid = {"lr": -1, "weight_decay": -1, "rounding": "up", "seed": -1, "backend": "fast"}
    claims = Capabilities.like_adamw(
        dtype=dtype, device=device, bytes_per_parameter=BYTES[name], invalid_options=invalid
    )

    def factory(groups, **options):
        return build(name, groups, **{"backend": backend} | options)

    assert {"resume", "bytes_per_parameter"} <= set(check_optimizer(factory, claims))
