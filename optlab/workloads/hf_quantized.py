"""Checkpoints that bitsandbytes has quantized."""

from typing import Any

from optlab.nn import replace_linear


def make_trainable(model: Any) -> None:
    """Give the loaded layers our forward passes, and leave their codes and scales as they are."""
    import bitsandbytes as bnb

    from optlab.nn.bnb_layers import Int8Linear, NF4Linear

    ours = {bnb.nn.Linear4bit: NF4Linear, bnb.nn.Linear8bitLt: Int8Linear}
    for module in model.modules():
        if type(module) in ours:
            module.__class__ = ours[type(module)]
    # With these marks transformers refuses a cast, though only the other weights would take it.
    for mark in ("is_quantized", "quantization_method"):
        vars(model).pop(mark, None)


def quantize_as_configured(model: Any, settings: dict[str, Any]) -> None:
    """Give a model that was built from its config the layers that its checkpoint has."""
    from transformers.quantizers import HfQuantizer
    from transformers.quantizers.quantizers_utils import should_convert_module

    kept = HfQuantizer.get_modules_to_not_convert(
        model, settings.get("llm_int8_skip_modules"), list(model._keep_in_fp32_modules or ())
    )
    leaves = (name for name, module in model.named_modules() if not module._modules)
    exclude = [f"^{name}" for name in leaves if not should_convert_module(name, kept)]
    if settings.get("load_in_4bit"):
        double_quant = bool(settings.get("bnb_4bit_use_double_quant"))
        replace_linear(model, "nf4", exclude=exclude, double_quant=double_quant)
    else:
        threshold = settings.get("llm_int8_threshold", 6.0)
        replace_linear(model, "int8", exclude=exclude, trainable=False, threshold=threshold)
