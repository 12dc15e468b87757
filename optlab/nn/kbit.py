"""Freezing and casting a base model for fine-tuning."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from optlab.nn.casting import kept_in_fp32
from optlab.nn.surgery import is_embedding

# Where GPTQ and AWQ, HQQ, AQLM and EETQ keep their codes and scales.
_PACKED_ATTRIBUTES = ("qweight", "W_q", "codebooks", "weight_scales")
_PACKED_PARAMETERS = ("Params4bit", "Int8Params")


def prepare_kbit(model: nn.Module, *, input_grads: bool = True) -> nn.Module:
    """Prepare a quantized model for adapters, in place, and return it.

    It freezes everything but LoRA's weights, and keeps the norms in fp32; they still return the
    dtype that they are given. Nothing else is cast, so quantized layers (bitsandbytes, GPTQ, AQLM,
    EETQ, HQQ) keep their codes and scales. It does not switch checkpointing on. It switches
    transformers' hub kernels off, which would undo the norms' casts at each `train` or `eval`.

    Reentrant checkpointing drops all gradients of a block whose inputs need none, which is so
    behind a frozen embedding. `input_grads` makes them need one. `checkpoint_blocks` works without.
    """
    for name, parameter in model.named_parameters():
        if not any(part.startswith("lora_") for part in name.split(".")):
            parameter.requires_grad_(False)
    for module in _unquantized(model):
        if getattr(module, "use_kernels", False) and hasattr(module, "set_use_kernels"):
            module.set_use_kernels(False)  # type: ignore[operator]
        if _is_norm(module) and not _runs_in_fp32(module):
            module.float()
            module.forward = partial(_in_fp32, module.forward)
    if input_grads:
        embeddings = [module for module in model.modules() if is_embedding(module)]
        for module in embeddings:
            if _output_needs_grad not in module._forward_hooks.values():
                module.register_forward_hook(_output_needs_grad)
        if _inputs_need_grad not in model._forward_pre_hooks.values():
            model.register_forward_pre_hook(_inputs_need_grad, with_kwargs=True)
    return model


def cast_trainable(model: nn.Module, frozen_dtype: torch.dtype = torch.bfloat16) -> nn.Module:
    """Keep trainable weights in fp32 and frozen ones in half, in place, and return the model.

    Run the model under autocast to `frozen_dtype`. Parameters keep their identity, and so their
    ties. Frozen weights stay as they are in quantized layers, in norms that `prepare_kbit` has put
    in fp32, beside running statistics, whose dtype they must share, and where a transformers
    model asks for fp32.
    """
    if frozen_dtype not in (torch.bfloat16, torch.float16):
        raise ValueError(
            f"frozen_dtype must be torch.bfloat16 or torch.float16, not {frozen_dtype!r}"
        )
    asked = kept_in_fp32(model, frozen_dtype)
    for module in _unquantized(model):
        keep = _runs_in_fp32(module) or getattr(module, "running_mean", None) is not None
        for parameter in module.parameters(recurse=False):
            if parameter.requires_grad and keep:
                module.float()
            elif parameter.is_floating_point() and not keep and id(parameter) not in asked:
                dtype = torch.float32 if parameter.requires_grad else frozen_dtype
                parameter.data = parameter.data.to(dtype)
                if parameter.grad is not None:
                    parameter.grad = parameter.grad.to(dtype)
    return model


def is_quantized(module: nn.Module) -> bool:
    """Whether this module itself, not a child, stores a quantized weight."""
    if hasattr(module, "base_layer"):  # peft's wrappers pass on their layer's attributes.
        return False
    return any(hasattr(module, name) for name in _PACKED_ATTRIBUTES) or any(
        type(parameter).__name__ in _PACKED_PARAMETERS
        or not (parameter.is_floating_point() or parameter.is_complex())
        for parameter in module.parameters(recurse=False)
    )


def _unquantized(module: nn.Module) -> Iterator[nn.Module]:
    if not is_quantized(module):
        yield module
    for child in module.children():
        yield from _unquantized(child)


def _is_norm(module: nn.Module) -> bool:
    # By name, since most model families define an RMSNorm of their own.
    named = any("Norm" in base.__name__ for base in type(module).__mro__)
    sizes = [parameter.ndim for parameter in module.parameters()]
    return named and not module._modules and bool(sizes) and not hasattr(module, "in_features")


def _runs_in_fp32(module: nn.Module) -> bool:
    return getattr(module.forward, "func", None) is _in_fp32


def _in_fp32(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """fp32 weights would otherwise refuse a half input, or pass fp32 on to a half layer."""
    if not args:
        return forward(**kwargs)
    output = forward(args[0].float(), *args[1:], **kwargs)
    return output.to(args[0].dtype) if isinstance(output, Tensor) else output


def _needing_grad(x: Any) -> Any:
    if isinstance(x, Tensor) and x.is_floating_point() and not x.requires_grad:
        # Not requires_grad_(): that makes a leaf, which the model could no longer change in place.
        return x + x.new_zeros((), requires_grad=True)
    return x


def _output_needs_grad(module: nn.Module, args: Any, output: Any) -> Any:
    return _needing_grad(output) if torch.is_grad_enabled() else output


def _inputs_need_grad(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """For models that start from images or features. Masks and labels are left alone."""
    if not torch.is_grad_enabled():
        return None
    main = getattr(module, "main_input_name", None)
    named = {key: _needing_grad(kwargs[key]) for key in (main, "inputs_embeds") if key in kwargs}
    return (*map(_needing_grad, args[:1]), *args[1:]), kwargs | named
