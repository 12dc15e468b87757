"""LoRA and quantized base weights, in the tools that are built on Trainer."""

import re

from optlab.catalog.option import Option, canonical
from optlab.config.ds_config import dtype_of
from optlab.convert.config import COUNT, FLAG, TEXT
from optlab.convert.draft import STAND_IN_MODULES, Draft
from optlab.convert.tools import AXOLOTL, SWIFT, TRAINER, TRL, Arguments
from optlab.convert.unread import Harmless

HALVES = {"bfloat16": "bf16", "float16": "fp16"}
_INT8_THRESHOLD = 6.0
"""The default of transformers' BitsAndBytesConfig, which all of these tools keep."""


def convert_adapter(args: Arguments, draft: Draft) -> None:
    key, default = args.key("tuner"), args.tool.defaults.get("tuner")
    if args.tool is SWIFT and only_galore_keys(args, draft):
        default = None
        draft.warn("With no tuner_type, the suite trains every weight; ms-swift adds LoRA.")
    if args.read("use_lora", FLAG):
        default = "lora"
    kind = args.take_word(key, (), default)
    if kind not in (None, "full", "lora", "qlora"):
        args.drop(f"optlab has no {kind}, so the suite trains every weight", key)
    if kind not in ("lora", "qlora"):
        why = "no key that the converter knows switches LoRA on; set adapter: lora if it is"
        known = args.tool is not TRAINER or args.has(key) or args.has(args.key("use_lora"))
        names = [name for name in args.names() if name.startswith("lora_")]
        args.drop(Harmless("LoRA is off") if known else why, *names, args.key("lora_targets"))
        return
    draft.choose("adapter", "lora")
    for option in ("rank", "alpha", "dropout"):
        draft.set_option("adapter", option, *args.source(f"lora_{option}"))
    if args.take(args.first("use_rslora", "peft_use_rslora"), FLAG):  # scales by alpha / sqrt(rank)
        lora = draft.axes["adapter"]
        lora["alpha"] = lora.get("alpha", 2 * lora["rank"]) * lora["rank"] ** 0.5
    if args.take("lora_target_linear", FLAG):
        args.drop(Harmless("lora_target_linear takes every linear layer"), args.key("lora_targets"))
        extra = module_names(args, "lora_targets") or []
        if any(re.search("embed|head", name) for name in extra):
            args.drop(
                "the suite adapts only the linear layers but the head", args.key("lora_targets")
            )
    elif not _set_modules(args, draft, "targets", "lora_targets"):
        draft.warn(
            "With no target modules, peft picks a few for each kind of model, such as q_proj and "
            "v_proj. The suite adapts every linear layer; name them in targets."
        )
    _set_modules(args, draft, "modules_to_save", "modules_to_save")
    args.drop(
        'name fused experts in targets, as "*.experts"',
        "lora_target_parameters",
        "target_parameters",
    )
    for key in ("lora_model_dir", "adapter_name_or_path", "adapters"):
        args.drop("the suite starts from new adapters", key)


def only_galore_keys(args: Arguments, draft: Draft) -> bool:
    """Whether nothing but its GaLore keys marks the config as ms-swift's."""
    marked = "swift" in draft.programs or args.has(args.key("tuner"))
    return not marked and any("galore" in name for name in args.names())


def module_names(args: Arguments, setting: str) -> list[str] | None:
    if (written := args.read(setting, Option("strings"))) is None:
        return None
    return [part.strip() for each in written for part in each.split(",") if part.strip()]


def _set_modules(args: Arguments, draft: Draft, option: str, setting: str) -> bool:
    """Returns whether the config or its tool names any modules."""
    names = module_names(args, setting)
    if not names or list(map(canonical, names)) in (["alllinear"], ["all"]):
        return bool(names)
    if not all(re.fullmatch(r"[\w.]+", name) for name in names):
        why = (
            f"the suite's {option} takes names and * patterns, and no regular expression or preset"
        )
        args.drop(why, args.key(setting))
    elif draft.stands_in and not set(names) <= set(STAND_IN_MODULES):
        args.drop(
            f"they are your model's modules; name them in {option} with it", args.key(setting)
        )
    else:
        draft.axes["adapter"][option] = names
    return True


def convert_quantization(args: Arguments, draft: Draft) -> None:
    asked = {
        key: bits
        for key, bits in (("load_in_4bit", 4), ("load_in_8bit", 8))
        if args.take(key, FLAG)
    }
    method = args.take_word(args.key("quant_method"), (), None if args.tool is SWIFT else "bnb")
    args.defaults.pop(args.key("quant_method"), None)
    if bits := args.read("quant_bits", COUNT):
        asked[args.key("quant_bits")] = bits
    if args.tool is AXOLOTL and args.peek("adapter") == "qlora" and not asked:
        asked["load_in_4bit"] = 4
    if not asked:
        return
    key, bits = next(iter(asked.items()))
    if method not in ("bnb", "bitsandbytes") or bits not in (4, 8):
        why = "optlab quantizes base weights only with bitsandbytes, to 4 or 8 bits"
        args.drop(why, key, args.key("quant_method"))
    elif re.search(r"bnb|nf4", draft.workload.get("model", "").rpartition("/")[2], re.IGNORECASE):
        args.drop(Harmless("by its name, the checkpoint is quantized already"), key)
    elif bits == 8:
        draft.attempt("layers", {"name": "int8", "threshold": _INT8_THRESHOLD}, args, key)
    else:
        choice = {"name": "nf4", "double_quant": args.read("double_quant", FLAG)}
        draft.attempt("layers", choice, args, key)
        compute = HALVES.get(dtype_of(args.peek("bnb_4bit_compute_dtype")))
        if compute == draft.name_of("precision")[:4]:
            args.take("bnb_4bit_compute_dtype", TEXT)
        if (args.read("quant_type", TEXT) or "nf4").lower() != "nf4":
            args.drop("optlab's 4-bit layers are NF4", args.key("quant_type"))
    if args.tool is TRL and "layers" in draft.axes:
        draft.warn("On a quantized model TRL stores the adapters in bf16, and the suite in fp32.")
