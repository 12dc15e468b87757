"""The parts of transformer_engine.pytorch that optlab calls."""

import math
import pickle
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils._python_dispatch import _disable_current_modes

from transformer_engine.common import recipe as recipes

state = SimpleNamespace(capability=(9, 0), recipe=None, called=set(), depth=0, calls=[])


def _check(supported, reason, return_reason):
    return (supported, "" if supported else reason) if return_reason else supported


def is_fp8_available(return_reason=False):
    return _check(state.capability >= (8, 9), "compute capability 8.9 required", return_reason)


def is_fp8_block_scaling_available(return_reason=False):
    return _check(state.capability >= (9, 0), "compute capability 9.0 required", return_reason)


def is_mxfp8_available(return_reason=False):
    supported = (10, 0) <= state.capability < (12, 0)
    return _check(supported, "compute capability 10.0 required", return_reason)


class autocast:
    def __init__(self, enabled=True, calibrating=False, recipe=None, amax_reduction_group=None):
        self.recipe = (recipe or recipes.DelayedScaling()) if enabled else None
        self.outer = None

    def __enter__(self):
        if self.outer is not None:
            raise RuntimeError("autocast cannot be entered more than once concurrently")
        self.outer = (state.recipe, state.called)
        state.recipe, state.called = self.recipe, set()
        state.depth += 1

    def __exit__(self, *error):
        (state.recipe, state.called), self.outer = self.outer, None
        state.depth -= 1


def _fp8(x):
    scale = 448 / x.abs().max().float().clamp(min=1e-12)
    return ((x * scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() / scale).to(x.dtype)


class _Gemm(torch.autograd.Function):
    """The real kernels are not torch operators, so no dispatch mode sees them."""

    @staticmethod
    def forward(ctx, x, weight, fp8):
        with _disable_current_modes():
            x, weight = (_fp8(x), _fp8(weight)) if fp8 else (x, weight)
            ctx.save_for_backward(x, weight)
            return x @ weight.t()

    @staticmethod
    def backward(ctx, grad):
        if state.depth:
            raise RuntimeError("the backward pass must run outside te.autocast")
        x, weight = ctx.saved_tensors
        with _disable_current_modes():
            return grad @ weight, grad.flatten(0, -2).t() @ x.flatten(0, -2), None


class Linear(nn.Module):
    def __init__(
        self,
        in_features,
        out_features,
        sequence_parallel=None,
        *,
        init_method=None,
        bias=True,
        params_dtype=None,
        device="cuda",
    ):
        if sequence_parallel is not None:
            raise TypeError("the third positional argument is sequence_parallel, not bias")
        super().__init__()
        self.in_features, self.out_features, self.use_bias = in_features, out_features, bias
        like = {"device": device, "dtype": params_dtype}
        self.weight = nn.Parameter(torch.empty(out_features, in_features, **like))
        (init_method or (lambda weight: nn.init.normal_(weight, std=0.023)))(self.weight)
        self.bias = nn.Parameter(torch.zeros(out_features, **like)) if bias else torch.empty(0)
        self.fp8, self.fp8_meta = False, {}

    def init_fp8_meta_tensors(self, recipe):
        for key, per_gemm in (("scaling_fwd", 3), ("scaling_bwd", 2)):
            count = per_gemm * self.fp8_meta["num_gemms"]
            history = torch.zeros(recipe.amax_history_len, count)
            new = SimpleNamespace(scale=torch.ones(count), amax_history=history)
            self.fp8_meta.setdefault(key, new)

    def get_extra_state(self):
        if "scaling_fwd" not in self.fp8_meta:
            return torch.empty(0, dtype=torch.uint8)
        return torch.frombuffer(bytearray(pickle.dumps(self.fp8_meta)), dtype=torch.uint8)

    def set_extra_state(self, value):
        if value.numel():  # as from release 2.18 on
            raise RuntimeError("Refusing to load pickled extra state")

    def _note_amax(self, inp, recipe):
        """The history is kept, though the stand-in's products scale by the present values."""
        self.fp8_meta.update(recipe=recipe, num_gemms=1)
        self.init_fp8_meta_tensors(recipe)
        scaling = self.fp8_meta["scaling_fwd"]
        scaling.amax_history.copy_(scaling.amax_history.roll(1, 0))
        scaling.amax_history[0] = inp.detach().abs().max()
        scaling.scale.copy_(448 / scaling.amax_history.amax(0))

    def forward(self, inp, is_first_microbatch=None):
        recipe = state.recipe
        self.fp8 = recipe is not None
        state.calls.append(recipe)
        if self.fp8:
            sizes = (math.prod(inp.shape[:-1]), self.in_features, self.out_features)
            if any(size % recipe.multiple for size in sizes):
                raise ValueError(f"FP8 needs multiples of {recipe.multiple}, not {sizes}")
            if getattr(recipe, "reduce_amax", False) and id(self) in state.called:
                raise RuntimeError("delayed scaling allows one call of a module per context")
            state.called.add(id(self))
            if isinstance(recipe, recipes.DelayedScaling):
                self._note_amax(inp, recipe)
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
        elif (dtype := inp.dtype) != self.weight.dtype:
            raise TypeError("Data types for parameters must match when outside of autocast")
        out = _Gemm.apply(inp.to(dtype), self.weight.to(dtype), self.fp8)
        return out + self.bias.to(dtype) if self.use_bias else out


class LayerNormLinear(nn.Module):
    """Only named, by peft."""


class LayerNormMLP(nn.Module):
    """Only named, by peft."""


class _Checkpoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, function, contexts, *args):
        ctx.function, ctx.again, ctx.recipe = function, contexts[1], state.recipe
        ctx.rng = torch.get_rng_state()
        ctx.amp = torch.get_autocast_dtype("cpu"), torch.is_autocast_enabled("cpu")
        ctx.others = [None if torch.is_tensor(arg) else arg for arg in args]
        ctx.save_for_backward(*(arg if torch.is_tensor(arg) else None for arg in args))
        with contexts[0]:
            return function(*args)

    @staticmethod
    def backward(ctx, *grads):
        args = [
            other if saved is None else saved.detach().requires_grad_(saved.requires_grad)
            for saved, other in zip(ctx.saved_tensors, ctx.others, strict=True)
        ]
        fp8 = autocast(enabled=ctx.recipe is not None, recipe=ctx.recipe)
        amp = torch.autocast("cpu", *ctx.amp)
        with torch.random.fork_rng(devices=[]), torch.enable_grad(), ctx.again, amp, fp8:
            torch.set_rng_state(ctx.rng)
            outputs = ctx.function(*args)
        outputs = (outputs,) if torch.is_tensor(outputs) else outputs
        pairs = [p for p in zip(outputs, grads, strict=True) if getattr(p[0], "requires_grad", 0)]
        torch.autograd.backward(*zip(*pairs, strict=True))
        return None, None, *(getattr(arg, "grad", None) for arg in args)


@torch.compiler.disable
def checkpoint(function, *args, use_reentrant=True, context_fn=None):
    """Reentrant: it follows flat tensors only, and needs an input that requires a gradient."""
    if not use_reentrant:
        raise NotImplementedError("the stand-in has the reentrant form only")
    contexts = context_fn() if context_fn else (nullcontext(), nullcontext())
    return _Checkpoint.apply(function, contexts, *args)
