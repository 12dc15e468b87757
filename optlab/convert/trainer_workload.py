"""The model, task and data of the tools that are built on Trainer."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from optlab.catalog.option import Option, as_switch
from optlab.config.document import read_document
from optlab.convert.config import ANY, COUNT, FLAG, SHARE, TEXT, Config
from optlab.convert.draft import Draft
from optlab.convert.tools import AXOLOTL, LLAMA_FACTORY, SWIFT, TRL, Arguments
from optlab.convert.unread import Harmless
from optlab.errors import InputError

_MODEL_OPTIONS = {
    "revision": ("revision", TEXT),
    "tokenizer": ("tokenizer_name", TEXT),
    "trust_remote_code": ("trust_remote_code", FLAG),
    "context": ("context", COUNT),
}
_SUPERVISED = {"stage": ("sft", "pt"), "task_type": ("causal_lm", "seq_cls")}
"""Values of these keys that keep to a loss that the workload has."""
_OTHER_LOSS = ("rl", "rlhf_type", "reward_model", "process_reward_model", "beta", "num_generations")
_OTHER_LOSS_PROGRAM = re.compile(
    r"(\w+_)?(rlhf|([cdmptx]|gr|or|gs|sd)po|kto|bco|rloo|reward|prm|gkd|gold|nash_md|distillation)"
    r"((_\w+)?\.py)?"
)
"""ms-swift's command, and TRL's commands and example scripts."""
_ONE_DATA_SET = "the workload reads one data set, the first"
_WHOLE_FILE = "the workload reads the whole of a file"
_SCRIPTS = {"run_mlm.py": "masked", "run_glue.py": "classification"}
_SCRIPTS |= {"run_classification.py": "classification"}
_HUB_NAME = re.compile(
    r"\w[\w.-]*/\w[\w.-]*(?<!\.json)(?<!\.jsonl)(?<!\.txt)(?<!\.csv)(?<!\.parquet)"
)
_FORMAT_OF_COLUMN = {
    "messages": "messages",
    "conversations": "messages",
    "instruction": "alpaca",
    "prompt": "pairs",
    "text": "text",
}
_AXOLOTL_FORMATS = {"chat_template": "messages", "alpaca": "alpaca", "completion": "text"}
_AXOLOTL_FORMATS |= {"pretrain": "text", "sharegpt": "messages"}
_AXOLOTL_DATA = {
    "name": "subset",
    "split": "split",
    "revision": "data_revision",
    "field_messages": "messages_field",
    "field": "field",
    "text_column": "field",
}
_FACTORY_COLUMNS = {
    "messages": {"messages": "messages_field"},
    "alpaca": {"prompt": "prompt_field", "query": "input_field", "response": "completion_field"},
    "text": {"prompt": "field"},
}


def convert_workload(args: Arguments, draft: Draft) -> None:
    if model := args.read("model", TEXT):
        folder = draft.existing(model)
        draft.workload = {"name": "hf", "model": str(folder or model)}
        for option, (setting, kind) in _MODEL_OPTIONS.items():
            if value := args.read(setting, kind):
                draft.workload[option] = value
        if args.take("train_from_scratch", FLAG) or args.take("reinit_weights", FLAG):
            draft.workload["pretrained"] = False
        if "context" not in draft.workload:
            draft.warn("The config sets no length, so the workload's short context applies.")
        if args.tool is SWIFT and not folder and not args.take("use_hf", FLAG):
            draft.notes.append("The model's ModelScope name is looked up on Hugging Face's hub.")
    else:
        args.drop("the stand-in workload keeps its short context", args.key("context"))
    if _task(args, draft):
        readers = {AXOLOTL.kind: _axolotl_data, LLAMA_FACTORY.kind: _factory_data}
        readers.get(args.tool.kind, _data)(args, draft)
        _records(args, draft)
    if model and "data" not in draft.workload:
        draft.notes.append("optlab's built-in text stands in for your data. Set workload.data.")
    elif model and not {"val_data", "val_split"} & draft.workload.keys():
        draft.notes.append("The suite holds out a tenth of the data for validation.")
    args.drop(Harmless("the suite holds out its own share"), args.key("held_out"))


def _task(args: Arguments, draft: Draft) -> bool:
    """Returns False for preference and reinforcement learning, whose data no workload reads."""
    other = [key for key in _OTHER_LOSS if args.has(key) and as_switch(args.peek(key)) is not False]
    other += [k for k, ours in _SUPERVISED.items() if args.take_word(k, ours) not in (None, *ours)]
    other += [x for x in draft.programs if _OTHER_LOSS_PROGRAM.fullmatch(x)]
    if other:
        draft.warn(
            f"The config trains with another loss (see {other[0]}), which optlab lacks. The suite "
            "applies its settings to next-token prediction, and leaves out its data."
        )
        why = "it belongs to that loss"
        args.drop(why, *other, args.key("data"), "datasets", "dataset_mixture", "trl")
        return False
    task = next((_SCRIPTS[word] for word in draft.programs if word in _SCRIPTS), None)
    task = "classification" if args.peek("task_type") == "seq_cls" else task
    if not draft.stands_in:
        if share := args.take("mlm_probability", SHARE):
            task, draft.workload["mask_probability"] = "masked", share
        if task:
            draft.workload["task"] = task
    return True


def _set_source(draft: Draft, option: str, config: Config, key: str, hub: bool = True) -> bool:
    """Carry over one file, folder or name on Hugging Face's hub."""
    names = config.take(key, Option("strings")) or []
    path = draft.existing(names[0]) if len(names) == 1 else None
    if path and draft.stands_in:
        return draft.attempt_workload({option: str(path)}, config, key)
    if path or (hub and not draft.stands_in and len(names) == 1 and _HUB_NAME.fullmatch(names[0])):
        draft.workload[option] = str(path or names[0])
    elif names:
        where = (
            "one file here" if draft.stands_in else "one file here or name on Hugging Face's hub"
        )
        config.drop(f"it is not {where}; set workload.{option} to yours", key)
    return option in draft.workload


def _set_options(draft: Draft, config: Config, options: dict[str, str]) -> None:
    """`options` maps the config's keys to the workload's."""
    for key, option in options.items():
        if draft.stands_in or not (value := config.take(key, TEXT)):
            continue
        if option.endswith("field") or not _reads_file(draft):
            draft.workload[option] = value
        elif (option, value) != ("split", "train"):
            config.drop(_WHOLE_FILE, key)


def _reads_file(draft: Draft) -> bool:
    return bool((path := draft.existing(draft.workload["data"])) and path.is_file())


def _first_entry(config: Config, key: str) -> Config | None:
    if not isinstance(entries := config.peek(key), list) or not entries:
        return config.at(key) if isinstance(entries, dict) else None
    for index in range(1, len(entries)):
        config.outcomes[(*config.path, key, index)] = _ONE_DATA_SET
    return config.at(key, 0)


def _data(args: Arguments, draft: Draft) -> None:
    """Trainer's example scripts, ms-swift, TRL, and the mixtures of the alignment handbook."""
    hub = args.tool is not SWIFT or args.take("use_hf", FLAG)
    form = "text" if "pt" in draft.programs else None
    if mixture := _first_entry(args.at("dataset_mixture"), "datasets"):
        if not _set_source(draft, "data", mixture, "id"):
            return
        _set_options(draft, mixture, {"config": "subset", "split": "split"})
        columns = mixture.take("columns", Option("strings")) or []
        form = next(filter(None, map(_FORMAT_OF_COLUMN.get, columns)), None)
        if mixture.take("weight", Option("float")) not in (None, 1):
            mixture.drop("take a slice in workload.split, such as train[:1000]", "weight")
    elif not _set_source(draft, "data", args, args.key("data"), hub):
        return
    _set_source(draft, "val_data", args, args.key("val_data"), hub)
    _set_options(draft, args, {args.key(x): x for x in ("subset", "split", "val_split")})
    form = form or _format_of_file(Path(draft.workload["data"]))
    if args.tool is TRL and (args.take("assistant_only_loss", FLAG) or args.has("chat_template")):
        form = form or "messages"
    if form in (None, "text") and args.has("dataset_text_field"):
        form = "text"
        _set_options(draft, args, {"dataset_text_field": "field"})
    if form and not draft.stands_in and "task" not in draft.workload:
        draft.workload["format"] = form


def _format_of_file(path: Path) -> str | None:
    if path.suffix == ".txt":
        return "text"
    if path.suffix not in (".json", ".jsonl") or not path.is_file():
        return None
    with suppress(OSError), path.open(errors="replace") as file:
        columns = re.findall(r'(?<!\\)"(\w+)"\s*:', file.read(2**16))
        return next((form for key, form in _FORMAT_OF_COLUMN.items() if key in columns), None)
    return None


def _axolotl_data(args: Arguments, draft: Draft) -> None:
    key = args.first("datasets", "pretraining_dataset")
    if isinstance(args.peek(key), str):
        _set_source(draft, "data", args, key)
        return
    if (entry := _first_entry(args, key)) is None:
        return
    written = str(entry.peek("type") or "pretrain" * (key != "datasets"))
    if (form := _AXOLOTL_FORMATS.get(written)) is None:
        args.drop("its type is not chat_template, alpaca or completion; set workload.data", key)
    elif _set_source(draft, "data", entry, "path") and not draft.stands_in:
        draft.workload["format"] = form
        entry.take("type", ANY)
        _set_options(draft, entry, _AXOLOTL_DATA)
        for name in ("message_property_mappings", "message_field_role", "message_field_content"):
            fields = value.values() if isinstance(value := entry.peek(name), dict) else [value]
            if all(each in ("from", "value", "role", "content") for each in fields):
                entry.take(name, ANY)
        if form == "alpaca":
            draft.warn("axolotl puts these records in Alpaca's prompt, and the suite in a chat's.")


def _factory_data(args: Arguments, draft: Draft) -> None:
    """LLaMA-Factory looks its data sets up in a dataset_info.json."""
    name, *others = str(args.take("dataset", ANY)).split(",")
    folder = args.take("dataset_dir", TEXT) or "data"
    found, entry = draft.existing(f"{folder}/dataset_info.json"), None
    with suppress(InputError):
        entry = found and Config(read_document(found)).at(name.strip())
    if not found or not entry or not entry.names() or draft.stands_in:
        why = f"it is no entry of {folder}/dataset_info.json here; set workload.data to yours"
        args.drop(why, "dataset")
        return
    file = entry.take("file_name", TEXT)
    if not (
        data := entry.take("hf_hub_url", TEXT) or (file and draft.existing(found.parent / file))
    ):
        args.drop("its entry names no file here and no hub data set; set workload.data", "dataset")
        return
    form = "messages" if entry.take("formatting", TEXT) in ("sharegpt", "openai") else "alpaca"
    form = "text" if args.peek("stage") == "pt" else form
    draft.workload |= {"data": str(data), "format": form}
    _set_options(draft, entry, {"subset": "subset", "split": "split"})
    _set_options(draft, entry.section("columns"), _FACTORY_COLUMNS[form])
    entry.drop(Harmless("it is another copy of the data"), "ms_hub_url", "om_hub_url")
    draft.included.append(entry)
    args.drop(_ONE_DATA_SET, *["dataset"] * bool(others))
    if _reads_file(draft):
        args.drop(_WHOLE_FILE, "max_samples")
    elif most := args.take("max_samples", COUNT):
        draft.workload["split"] = f"{draft.workload.get('split', 'train')}[:{most}]"


def _records(args: Arguments, draft: Draft) -> None:
    """How records become tokens. The workload refuses an option that its data would ignore."""
    form, key = draft.workload.get("format"), args.first("template", "chat_template")
    keys = (key, args.key("packing"), args.key("train_on_inputs"))
    if form == "text":
        args.drop(Harmless("plain text is always packed, with a loss on every token"), *keys)
        return
    if form is None:
        why = "the form of the records is not known; set workload.format, and then this"
        args.drop(why, *(each for each in keys if as_switch(args.peek(each)) is not False))
        for each in keys[1:]:
            args.drop(Harmless("it is off"), *[each] * (as_switch(args.peek(each)) is False))
        if args.tool is TRL and "data" in draft.workload and not args.peek("completion_only_loss"):
            draft.warn("If the records are chats, TRL trains on every token: set loss_on: all.")
        return
    options: dict[str, Any] = {
        "packing": args.read("packing", FLAG) or args.take("neat_packing", FLAG)
    }
    everything = args.read("train_on_inputs", FLAG)
    if args.tool is TRL and form == "pairs":
        everything = args.take("completion_only_loss", FLAG) is False
    elif args.tool is TRL:
        everything = not args.take("assistant_only_loss", FLAG)
    options["loss_on"] = everything and "all"
    if (template := args.take(key, TEXT)) == "chatml":
        options["template"] = template
    elif template not in (None, "tokenizer_default"):
        why = "the suite uses the tokenizer's template; give yours as a .jinja file in template"
        args.drop(why, key)
    draft.workload |= {option: value for option, value in options.items() if value}
