"""LoRA through peft, in place, on any model."""

import re
import warnings
from functools import partial
from typing import Any

import torch
from torch import nn

from optlab.nn import earlier_lora, surgery
from optlab.nn.fp8 import is_te_module
from optlab.nn.kbit import is_quantized
from optlab.nn.patterns import Patterns, checked_patterns, matches
from optlab.nn.roles import find_heads, is_inside
from optlab.nn.surgery import Replacement

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_TASK_MODEL = re.compile(r"For\w*(Classification|QuestionAnswering|MultipleChoice)")
_TASK_HEADS = (
    "classifier",
    "score",
    "qa_outputs",
    "classification_head",
    "logits_proj",
    "sequence_summary",
)


def add_lora(
    model: nn.Module,
    *,
    rank: int = 8,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: Patterns = None,
    modules_to_save: Patterns = None,
) -> Replacement:
    """Freeze the model and add trainable low-rank adapters (Hu et al., arXiv 2106.09685).

    Each target computes W x + (alpha / rank) B A x, where B starts at zero; alpha defaults to
    twice the rank. The model keeps its class and its forward. On int8 or nf4 layers this is QLoRA.

    `targets` are module names or patterns. The default is every linear layer but the head, or
    every convolution in a model that has no other linear layers. `modules_to_save` stay trainable
    in full. They are trained where they are: peft would train a copy, which ends a tie between
    head and embedding and stores the weight twice.

    The head of a transformers classifier is new, so it trains in full unless `targets` names it.
    Experts that are fused into one tensor are adapted only if `targets` names them.
    """
    if not isinstance(rank, int) or rank < 1:
        raise ValueError(f"rank must be a positive whole number, not {rank!r}")
    if alpha is not None and not alpha > 0:
        raise ValueError(f"alpha must be positive, not {alpha!r}")
    if not 0 <= dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {dropout!r}")
    if any(hasattr(module, "lora_A") for module in model.modules()):
        raise ValueError("model already has LoRA adapters")
    targets = None if targets is None else checked_patterns(model, "targets", targets)
    asked = checked_patterns(model, "modules_to_save", modules_to_save)
    saved = asked + [f"^{name}" for name in task_heads(model) if not matches(name, targets or ())]
    chosen, report = _choose(model, targets, saved, find_heads(model) if targets is None else [])
    if not chosen and targets is not None:  # They name layers of the head alone.
        saved = asked
        chosen, report = _choose(model, targets, saved, [])
    in_full, asked_in_full = _parameters_to_save(model, saved), _parameters_to_save(model, asked)
    if not chosen:
        raise ValueError(f"targets: no layer can take an adapter ({report})")

    if dropout and any(_expert_weights(model.get_submodule(name)) for name in report.replaced):
        raise ValueError("dropout: peft has none for fused experts. Set it to 0.")

    settings = {"r": rank, "lora_alpha": alpha or 2 * rank, "lora_dropout": dropout}
    earlier_heads = earlier_lora.earlier_heads(model) if targets is None else []
    earlier, then = _choose(model, targets, asked, earlier_heads)
    if earlier and earlier != chosen:
        earlier_lora.remember(model, then, partial(_move, chosen, earlier, asked_in_full, settings))
    if head := [param for param in in_full if all(param is not x for x in asked_in_full)]:
        earlier_lora.remember_frozen(model, head)
    _attach(model, chosen, in_full, settings)
    return report


def _attach(
    model: nn.Module, chosen: list[list[str]], in_full: list[nn.Parameter], settings: dict[str, Any]
) -> None:
    dtype = _weight_dtype(model)
    _inject(model, tuple(names[0] for names in chosen), **settings)
    for first, *others in chosen:
        adapted: Any = model.get_submodule(first)
        adapted.train(adapted.base_layer.training)
        if is_quantized(adapted.base_layer):  # Codes have no floating dtype for peft to follow.
            adapted.lora_A.to(dtype)
            adapted.lora_B.to(dtype)
        for name in others:  # peft replaces a shared module under one of its names only.
            model.set_submodule(name, adapted)
    for parameter in in_full:
        parameter.requires_grad_(True)
    surgery.disable_fast_paths(model, [name for names in chosen for name in names])


def _move(
    present: list[list[str]],
    wanted: list[list[str]],
    in_full: list[nn.Parameter],
    settings: dict[str, Any],
    model: nn.Module,
) -> None:
    """Change which layers have adapters. Those that stay keep their parameters."""
    for name in (name for names in present if names not in wanted for name in names):
        model.set_submodule(name, model.get_submodule(f"{name}.base_layer"))
    if added := [names for names in wanted if names not in present]:
        del model.peft_config  # or peft would warn of a second adapter
        _attach(model, added, in_full, settings)


def lora_state_dict(model: nn.Module) -> dict[str, torch.Tensor]:
    """What fine-tuning changes: the trainable weights, and running statistics.

    Load it with `load_state_dict(..., strict=False)` after the same `add_lora` on the same base.
    """
    statistics = ("running_mean", "running_var", "num_batches_tracked")
    return {
        name: value.detach()
        for name, value in model.state_dict(keep_vars=True).items()
        if getattr(value, "requires_grad", False) or name.endswith(statistics)
    }


def task_heads(model: nn.Module) -> list[str]:
    """The unquantized modules that a transformers classifier adds to its pretrained base."""
    return [
        f"{prefix}.{name}".lstrip(".")
        for prefix, module in model.named_modules()
        if hasattr(module, "base_model_prefix") and _TASK_MODEL.search(type(module).__name__)
        for name, child in module.named_children()
        if name.endswith(_TASK_HEADS) and not any(map(is_quantized, child.modules()))
    ]


def _expert_weights(module: nn.Module) -> list[str]:
    """The parameters in which a mixture keeps one matrix for each of its experts."""
    if "expert" not in type(module).__name__.lower():
        return []
    return [name for name, param in module.named_parameters(recurse=False) if param.ndim == 3]


def _is_dense(module: nn.Module) -> bool:
    packed = is_quantized(module) and not surgery.is_embedding(module)
    return surgery.is_linear(module) or _is_te_linear(module) or packed


def _is_te_linear(module: nn.Module) -> bool:
    return is_te_module(module) and any(base.__name__ == "Linear" for base in type(module).__mro__)


def _is_adaptable(module: nn.Module) -> bool:
    is_layer = _is_dense(module) or surgery.is_embedding(module)
    return is_layer or isinstance(module, _CONVOLUTIONS) or bool(_expert_weights(module))


def _choose(
    model: nn.Module, targets: Patterns, saved: list[str], heads: list[str]
) -> tuple[list[list[str]], Replacement]:
    """All the names of each layer to adapt, and the report, which says what is left out."""

    def in_head(names: list[str]) -> bool:
        return any(is_inside(name, head) for name in names for head in heads)

    if targets is None:
        candidates = surgery.aliases(model, _is_dense)
        if all(map(in_head, candidates)):
            candidates += surgery.aliases(model, lambda module: isinstance(module, _CONVOLUTIONS))
        candidates += surgery.aliases(model, lambda module: bool(_expert_weights(module)))
    else:
        patterns = checked_patterns(model, "targets", targets)
        candidates = [
            names
            for names in surgery.aliases(model, _is_adaptable)
            if any(matches(name, patterns) for name in names)
        ]

    def reason_to_skip(names: list[str]) -> str | None:
        if any(matches(name, saved) for name in names):
            return "it is trained in full"
        if in_head(names):
            return "it is the head; name it in targets or modules_to_save to train it"
        if targets is None and _expert_weights(model.get_submodule(names[0])):
            return "its experts are fused into one tensor; name it in targets to adapt them"
        if getattr(model.get_submodule(names[0]), "groups", 1) != 1:
            return "it is a grouped convolution"
        return surgery.why_not_called(model, names[0])

    verdicts = [(names, reason_to_skip(names)) for names in candidates]
    chosen = [names for names, reason in verdicts if reason is None]
    skipped = {names[0]: reason for names, reason in verdicts if reason}
    return chosen, Replacement("lora", tuple(names[0] for names in chosen), skipped)


def _parameters_to_save(model: nn.Module, saved: list[str]) -> list[nn.Parameter]:
    found: list[nn.Parameter] = []
    for name, module in model.named_modules(remove_duplicate=False):
        if name and matches(name, saved):
            if is_quantized(module):
                raise ValueError(
                    f"modules_to_save: {name} is quantized and cannot be trained; "
                    "exclude it when you replace the layers"
                )
            found += module.parameters(recurse=False)
    return found


def _weight_dtype(model: nn.Module) -> torch.dtype:
    """The dtype of the model's largest unquantized weight; norms may be kept in another."""
    weights = [
        parameter
        for module in model.modules()
        if not is_quantized(module)
        for parameter in module.parameters(recurse=False)
        if parameter.ndim > 1
    ]
    return max(weights, key=torch.numel).dtype if weights else torch.float32


def _inject(model: nn.Module, names: tuple[str, ...], **settings: Any) -> None:
    try:
        import peft
    except (ImportError, RuntimeError) as error:  # It imports Transformer Engine, broken or not.
        raise ImportError(
            f'LoRA needs peft, which cannot load ({error}). Run: pip install "torch-optlab[hf]"'
        ) from error

    # One exact expression: in a list, peft would match each name against the end of every other.
    experts = {name: _expert_weights(model.get_submodule(name)) for name in names}
    layers = "|".join(re.escape(name) for name in names if not experts[name])
    fused = [f"{name}.{weight}" for name in names for weight in experts[name]]
    config = peft.LoraConfig(
        target_modules=layers or [], target_parameters=fused or None, **settings
    )
    te_classes = {type(module) for module in model.modules() if _is_te_linear(module)}
    if te_classes:  # Only recent releases of peft know Transformer Engine's layers.
        config._register_custom_module(dict.fromkeys(te_classes, peft.tuners.lora.Linear))
    # peft uses its bitsandbytes layers, the ones that can merge, only on a model marked like this.
    marks = [
        mark for mark in ("is_loaded_in_4bit", "is_loaded_in_8bit") if not hasattr(model, mark)
    ]
    vars(model).update(dict.fromkeys(marks, True))
    try:
        with warnings.catch_warnings():
            # Neither notice leaves anything to do: peft sets the layout of each layer itself.
            warnings.filterwarnings("ignore", "fan_in_fan_out is set to|Unsupported layer type")
            peft.inject_adapter_in_model(config, model)
    finally:
        for mark in marks:
            delattr(model, mark)
