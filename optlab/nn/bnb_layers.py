"""bitsandbytes' layers, made safe to train. Importing this module imports bitsandbytes.

The kernels and the stored formats are the library's. The forward passes are replaced, because the
library's ignore autocast, recast the bias Parameter in place, and (for int8) keep a quantized copy
of a trainable weight after that weight has changed.
"""

import copy
import logging
import weakref
from typing import Any

import bitsandbytes as bnb
import torch
from bitsandbytes.autograd._functions import MatMul8bitFp, MatMul8bitLt
from torch import Tensor, nn

from optlab.nn.surgery import autocast_input, features, linear_weight


class Int8Linear(bnb.nn.Linear8bitLt):
    """LLM.int8() (Dettmers et al., arXiv 2208.07339), with a trainable or a frozen weight."""

    def forward(self, x: Tensor) -> Tensor:
        x = autocast_input(x)
        state = bnb.MatmulLtState()
        state.threshold = self.state.threshold
        state.has_fp16_weights = self.state.has_fp16_weights
        state.is_training = torch.is_grad_enabled()
        weight = self.weight if state.is_training else self.weight.data
        if not state.has_fp16_weights:
            if self.weight.SCB.device != x.device:  # Module.to moves the codes alone.
                self.weight.SCB = self.weight.SCB.to(x.device)
            state.CB, state.SCB = self.weight.data, self.weight.SCB
        bias = None if self.bias is None else self.bias.to(x.dtype)
        rows = x.reshape(-1, self.in_features)  # The library's backward pass takes matrices only.
        # Only CUDA has all the kernels of int8 training. The library spares a CPU, but not MPS.
        decodes = state.is_training and x.device.type != "cuda"
        multiply = MatMul8bitFp.apply if decodes else MatMul8bitLt.apply
        # Without AVX-512 it sums the codes' products in a float matmul, which overflows in fp16.
        with torch.autocast("cpu", enabled=False):
            out = multiply(rows, weight, None, bias, state)
        if not state.has_fp16_weights and not torch.compiler.is_compiling() and x.numel():
            _release_input(out.grad_fn)
        return out.reshape(*x.shape[:-1], self.out_features)


class NF4Linear(bnb.nn.Linear4bit):
    """QLoRA's frozen 4-bit NormalFloat layer (Dettmers et al., arXiv 2305.14314)."""

    def forward(self, x: Tensor) -> Tensor:
        # This also leaves out the library's repacking for CPU inference, after which the layer
        # has no backward pass: one evaluation would end training.
        x = autocast_input(x)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        rows = x.reshape(-1, self.in_features)
        out = bnb.matmul_4bit(rows, self.weight, bias=bias, quant_state=self.weight.quant_state)
        return out.reshape(*x.shape[:-1], self.out_features)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # The library saves the scales but does not load them, leaving new codes on old scales.
        start = f"{prefix}weight."
        keys = [key for key in state_dict if key.startswith(start)]
        if scales := {key.removeprefix(start): state_dict.pop(key) for key in keys}:
            loaded = bnb.functional.QuantState.from_dict(scales, self.weight.device)
            self.weight.quant_state = self.quant_state = copy.deepcopy(loaded)
        super()._load_from_state_dict(state_dict, prefix, *args)


class _FullState(nn.Module):
    """Asks bitsandbytes' optimizers for 32-bit state for whichever Parameter is the weight.

    The library's own embeddings record the weight's position in the optimizer, for the whole
    process, so the tensor at that position in every later optimizer loses its 8-bit state too.
    This records the Parameter itself.
    """

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        super().register_parameter(name, param)
        self._request_full_state()

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._request_full_state()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._request_full_state()

    def _request_full_state(self) -> None:
        weight = self._parameters.get("weight")
        manager = bnb.optim.GlobalOptimManager.get_instance()
        if weight is not None and id(weight) not in manager.pid2config:
            manager.override_config(weight, "optim_bits", 32)
            # The entry is keyed by id, so the weight must outlive it.
            weakref.finalize(self, lambda: manager.pid2config.pop(id(weight), None))


class Embedding(_FullState, bnb.nn.Embedding):
    """An embedding whose state stays in 32 bits under a bitsandbytes optimizer."""


class StableEmbedding(_FullState, bnb.nn.StableEmbedding):
    """The same, followed by a LayerNorm (Dettmers et al., arXiv 2110.02861)."""

    norm: nn.Module

    def forward(self, input: Tensor) -> Tensor:
        # The library's forward feeds fp32 to the norm, which fails in a half-precision model.
        return self.norm(nn.Embedding.forward(self, input))


def int8_linear(
    layer: nn.Module, *, trainable: bool, threshold: float, device: torch.device | str | None = None
) -> nn.Module:
    logging.getLogger("bitsandbytes.autograd._functions").addFilter(_not_the_cast_notice)
    new = Int8Linear(*features(layer), False, trainable, threshold, device="meta")
    weight = linear_weight(layer)
    if not trainable:
        halves = weight.detach().half().contiguous().to(device or weight.device)
        codes, scales, _ = bnb.functional.int8_vectorwise_quant(halves)
        weight = bnb.nn.Int8Params(codes, requires_grad=False, CB=codes, SCB=scales)
    new.weight, new.bias = weight, layer.bias
    return new


def nf4_linear(
    layer: nn.Module,
    *,
    block_size: int,
    double_quant: bool,
    device: torch.device | str | None = None,
) -> nn.Module:
    weight = linear_weight(layer)
    new = NF4Linear(*features(layer), False, weight.dtype, double_quant, "nf4", device="meta")
    packed = bnb.nn.Params4bit(
        weight.detach(),
        blocksize=block_size,
        compress_statistics=double_quant,
        quant_type="nf4",
        module=new,
    )
    # The first move quantizes.
    new.weight, new.bias = packed.to(device or weight.device), layer.bias
    return new


def embedding(layer: Any, *, stable: bool) -> nn.Module:
    kind = StableEmbedding if stable else Embedding
    new: Any = kind.__new__(kind)
    # Not the library's constructor, which registers by position and draws new weights.
    nn.Embedding.__init__(
        new,
        layer.num_embeddings,
        layer.embedding_dim,
        layer.padding_idx,
        layer.max_norm,
        layer.norm_type,
        layer.scale_grad_by_freq,
        _weight=torch.empty_like(layer.weight, device="meta"),
    )
    new.weight = layer.weight
    if stable:
        like = {"device": layer.weight.device, "dtype": layer.weight.dtype}
        new.norm = nn.LayerNorm(layer.embedding_dim, **like)
        new.norm.requires_grad_(layer.weight.requires_grad)
    return new


def _release_input(node: Any) -> None:
    """Drop the input that the library keeps on its graph node, where checkpointing cannot free it.

    Only the weight's gradient reads it, and a frozen layer has none.
    """
    if node is not None:
        node.A, node.tensors = None, (None, None, None)


def _not_the_cast_notice(record: logging.LogRecord) -> bool:
    """The library logs this line on every call whose input is not fp16."""
    return "inputs will be cast from" not in str(record.msg)
