"""Parameter groups for the GaLore optimizers."""

from typing import Any

from torch import nn

from optlab.optim.galore.int8_model import quantize_weights
from optlab.optim.galore.options import PROJECTION_DEFAULTS, RULES, check_options
from optlab.optim.galore.targets import Targets, select_weights
from optlab.optim.groups import ParamGroup, split_by_decay


def galore_param_groups(
    model: nn.Module,
    rank: int | str = 128,
    target_modules: Targets | None = None,
    *,
    weight_decay: float | None = None,
    int8_weights: bool = False,
    weight_group_size: int = 256,
    **options: Any,
) -> list[ParamGroup]:
    """Split a model's trainable parameters into projected, decayed and undecayed groups.

    By default the linears of attention and MLP blocks are projected; in a model that names no such
    block, every linear but the last. `target_modules` chooses linears and embeddings instead: each
    entry is a name or a regular expression that covers whole parts of a dotted module name, or
    `"all-linear"`. Matching nothing is an error.

    `options`, such as `update_proj_gap`, `scale`, `proj_type` or `lr`, go to the projected group;
    whatever is left out comes from the optimizer. `int8_weights` changes the model: it stores the
    projected weights in int8, with a scale for every `weight_group_size` values.
    """
    if not isinstance(model, nn.Module):
        raise ValueError(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    if unknown := sorted(options.keys() - RULES.keys()):
        known = ", ".join(PROJECTION_DEFAULTS)
        raise ValueError(f"galore_param_groups has no option {unknown[0]}; GaLore's are {known}")
    if rank is None:
        raise ValueError('rank must be a whole number of at least 1, or "auto", not None')
    decay = {} if weight_decay is None else {"weight_decay": weight_decay}
    settings = {"rank": rank, **decay, **options}
    storage = {"int8_weights": int8_weights, "weight_group_size": weight_group_size}
    # Adafactor's eps is a pair, so the optimizer checks that one.
    check_options({key: value for key, value in (settings | storage).items() if key != "eps"})
    weights = select_weights(model, target_modules)
    if int8_weights:
        quantize_weights(model, weights, weight_group_size)
        settings["int8_weights"] = True
    chosen = set(map(id, weights))
    rest = split_by_decay((param for param in model.parameters() if id(param) not in chosen), model)
    # `project: False` stops a rank passed to the optimizer from applying to these groups.
    return [
        {"params": weights, **settings},
        *(decay | group | {"project": False} for group in rest),
    ]
