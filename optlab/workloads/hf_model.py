"""Loading a Hugging Face model in fp32, with checks where transformers only warns."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pickle import UnpicklingError
from typing import Any

import torch
import transformers
from safetensors import SafetensorError
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from optlab.data.hub import Snapshot, first_line
from optlab.errors import InputError, UnavailableError, suggest
from optlab.nn.lora import task_heads
from optlab.nn.patterns import matches
from optlab.workloads import hf_quantized
from optlab.workloads.transformer import with_kernel


def load_config(found: Snapshot, changes: Mapping[str, Any], *, trust_remote_code: bool) -> Any:
    try:
        config, unused = transformers.AutoConfig.from_pretrained(
            found.folder, trust_remote_code=trust_remote_code, return_unused_kwargs=True, **changes
        )
    except Exception as error:  # Validators of a config raise types of their own.
        raise _refusal(found, error) from None
    for key in changes:
        if key in unused:
            hint = suggest(key, config.to_dict())
            raise InputError(f"{found.name}: its config has no '{key}'. {hint}")
    return config


def auto_class(found: Snapshot, config: Any, task: str | None, *, images: bool) -> Any:
    """The class of transformers that gives this model the task's head."""
    if task == "classification":
        kind = "Image" if images else "Sequence"
        return getattr(transformers, f"AutoModelFor{kind}Classification")
    if task == "masked":
        return transformers.AutoModelForMaskedLM
    seq2seq = config.is_encoder_decoder
    decodes = seq2seq or getattr(config, "is_decoder", False)
    if config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decodes:
        # transformers would give it a causal head, and only warn.
        raise InputError(
            f"{found.name}: is an encoder, which sees the tokens that it should predict. Set task "
            "to masked or classification, or choose a causal or sequence-to-sequence model."
        )
    if task not in (None, own := "seq2seq" if seq2seq else "causal"):
        raise InputError(f"task is {task}, but {found.name} is a {own} model")
    return transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM


def load_model(
    found: Snapshot,
    config: Any,
    auto: Any,
    *,
    pretrained: bool,
    attention: str,
    trust_remote_code: bool,
) -> Any:
    """On the meta device the config alone is used, so no weights are read or downloaded."""
    quantization = dict(getattr(config, "quantization_config", None) or {})
    is_bnb = quantization.get("load_in_4bit") or quantization.get("load_in_8bit")
    shared = {"dtype": torch.float32, "trust_remote_code": trust_remote_code}
    if attention != "auto":
        shared["attn_implementation"] = _register(attention)
    try:
        with _without_progress_bars():
            if pretrained and torch.get_default_device().type != "meta":
                placed = {"device_map": "cpu"} if is_bnb else {}  # or it takes the GPU
                model = _with_weights(auto, found, config, shared | placed)
                if is_bnb:
                    hf_quantized.make_trainable(model)
            else:
                model = auto.from_config(config, **shared)
                if is_bnb:
                    hf_quantized.quantize_as_configured(model, quantization)
    except InputError:
        raise
    except (ValueError, KeyError, ImportError, SafetensorError, UnpicklingError) as error:
        raise _refusal(found, error) from None
    if attention != "auto" and not hasattr(
        sys.modules[type(model).__module__], "ALL_ATTENTION_FUNCTIONS"
    ):
        raise InputError(f"{found.name}: its attention kernel cannot be chosen. Set it to auto.")
    # A cache of keys and values is for generation, and recomputed blocks would fill it twice.
    model.config.use_cache = False
    for module in model.modules():
        if _frequencies(module):
            module._apply = partial(_apply_keeping_inv_freq, module)
    return model.train()


def _frequencies(module: torch.nn.Module) -> dict[str, Any]:
    names = (name for name in module._non_persistent_buffers_set if name.endswith("inv_freq"))
    return {name: buffer for name in names if (buffer := module._buffers[name]) is not None}


def _apply_keeping_inv_freq(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Keep rotary frequencies in fp32 through a cast, as loading in half precision does.

    Rounded to bf16, they turn the angle at position 1,000 by as much as a radian.
    """
    exact = _frequencies(module)
    type(module)._apply(module, *args, **kwargs)
    for name, buffer in _frequencies(module).items():
        if buffer.dtype != exact[name].dtype:
            module._buffers[name] = exact[name].to(buffer.device)
    return module


def _with_weights(auto: Any, found: Snapshot, config: Any, shared: Mapping[str, Any]) -> Any:
    try:
        model, report = auto.from_pretrained(
            found.name,
            revision=found.commit,
            config=config,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
            use_kernels=False,  # or it swaps in kernels from the hub, which no cell asked for
            **shared,
        )
    except OSError as error:
        raise UnavailableError(
            f"{found.name}: its weights cannot be loaded: {first_line(error)}. Download them with "
            "offline mode off, or set pretrained to false."
        ) from None
    # transformers fills these with random numbers, and only warns.
    drawn = [*report["missing_keys"], *(each[0] for each in report["mismatched_keys"])]
    if heads := task_heads(model):  # A classifier's head and pooler are meant to be new.
        drawn = [name for name in drawn if not matches(name, ["pooler", *(f"^{x}" for x in heads)])]
    if missing := sorted(drawn):
        raise InputError(
            f"{found.name}: has no weights of the right shape for {missing[0]} "
            f"({len(missing)} in all). Undo the changes in config, or set pretrained to false."
        )
    return model


def _register(kernel: str) -> str:
    """The name of transformers' own SDPA attention, restricted to one kernel."""
    # transformers takes a name that holds "flash" for the flash-attn package.
    name = f"optlab_sdpa_{kernel[0]}"
    sdpa = transformers.AttentionInterface()["sdpa"]
    transformers.AttentionInterface.register(name, partial(with_kernel, kernel, sdpa))
    masks = transformers.AttentionMaskInterface
    masks.register(name, masks()["sdpa"])
    return name


def _refusal(found: Snapshot, error: Exception) -> InputError:
    if "trust_remote_code" in str(error):
        return InputError(
            f"{found.name}: comes with code of its own. Read it, then set trust_remote_code."
        )
    return InputError(f"{found.name}: cannot be loaded for this task: {first_line(error)}")


@contextmanager
def _without_progress_bars() -> Iterator[None]:
    logging = transformers.utils.logging
    shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        if shown:
            logging.enable_progress_bar()
