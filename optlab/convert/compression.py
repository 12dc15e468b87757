"""DeepSpeed's `compression_training`, whose quantization is `qat-int8` here."""

from optlab.catalog.option import Option
from optlab.convert.config import FLAG, WHOLE, Config
from optlab.convert.draft import STAND_IN_MODULES, Draft
from optlab.convert.unread import Harmless

_BITS = Option("int", minimum=1)


def convert_compression(compression: Config, draft: Draft) -> None:
    weights = compression.section("weight_quantization")
    activations = compression.section("activation_quantization")
    shared = weights.section("shared_parameters")
    if shared.take("enabled", FLAG):
        draft.choose("layers", "qat-int8", bits=8, activation_bits=0)
        _weights(weights, shared, draft)
        _activations(activations, draft)
    else:
        why = "weight_quantization is not enabled, and qat-int8 always rounds weights"
        compression.drop(why, "weight_quantization", "activation_quantization")
    compression.drop_rest("optlab quantizes, but neither prunes nor removes layers")


def _weights(weights: Config, shared: Config, draft: Draft) -> None:
    draft.set_option("layers", "rounding", shared, "rounding")
    draft.set_option("layers", "start_step", shared, "schedule_offset")
    _symmetric(shared)
    shared.drop(
        "it counts groups in a matrix; set group_size, the values in one", "quantize_groups"
    )
    if shared.take("quantize_weight_in_forward", FLAG) is False:
        shared.drop("qat-int8 always rounds in the forward pass", "quantize_weight_in_forward")
    group = _first_group(weights)
    params = group.section("params")
    _set_bits(draft, "bits", params, "target_bits")
    if params.take("start_bits", _BITS) not in (None, draft.axes["layers"]["bits"]):
        params.drop("qat-int8 has target_bits from its first step", "start_bits")
    params.drop("qat-int8 has target_bits from its first step", "quantization_period")
    modules = group.take("modules", Option("strings")) or ["*"]
    if "*" in modules:
        return
    if draft.stands_in and not set(modules) <= set(STAND_IN_MODULES):
        group.drop("they are your model's modules; name them in include with it", "modules")
    else:
        draft.axes["layers"]["include"] = [f"*{name}*" for name in modules]


def _activations(activations: Config, draft: Draft) -> None:
    shared = activations.section("shared_parameters")
    if not shared.take("enabled", FLAG):
        for section in (shared, activations):
            section.drop_rest(Harmless("activation_quantization is not enabled"))
        return
    draft.axes["layers"]["activation_bits"] = 8
    _symmetric(shared)
    if shared.take_word("range_calibration", ()) not in (None, "dynamic"):
        shared.drop("qat-int8 computes each token's range dynamically", "range_calibration")
    if shared.take("schedule_offset", WHOLE) != draft.axes["layers"].get("start_step", 0):
        shared.drop("qat-int8 starts on weights and activations together", "schedule_offset")
    group = _first_group(activations)
    _set_bits(draft, "activation_bits", group.section("params"), "bits")
    group.drop("qat-int8 rounds the inputs of the layers whose weights it rounds", "modules")


def _first_group(section: Config) -> Config:
    groups = section.section("different_groups")
    first, *others = groups.names() or ["none"]
    groups.drop(f"qat-int8 treats all layers alike, as {first} says", *others)
    return groups.section(first)


def _set_bits(draft: Draft, option: str, params: Config, key: str) -> None:
    if 2 <= (bits := params.take(key, _BITS) or 8) <= 16:
        draft.axes["layers"][option] = bits
    else:
        params.drop("qat-int8 takes 2 to 16 bits, so it keeps 8; bitnet is ternary", key)


def _symmetric(shared: Config) -> None:
    if shared.take_word("quantization_type", ()) not in (None, "symmetric"):
        shared.drop("qat-int8's grid is symmetric", "quantization_type")
