"""What the options of the `hf` workload mean for its data: the sources, and how to read them."""

from dataclasses import dataclass, replace
from pathlib import Path

from optlab.catalog.option import Options
from optlab.data import chats, datasets, image_folders, tables
from optlab.data.documents import Fields
from optlab.data.source import TEXT_NAMES, Source, built_in_name, find
from optlab.errors import InputError
from optlab.files import path_from

_DATA_SET_OPTIONS = ("subset", "split", "val_split", "data_revision")
_RECORD_OPTIONS = ("packing", "pad_multiple", "loss_on", "template")
_USED = {
    "text": ("format",),
    "pairs": ("format", *_RECORD_OPTIONS),
    "messages": ("format", "messages_field", *_RECORD_OPTIONS),
    "alpaca": ("format", "input_field", *_RECORD_OPTIONS),
    "labelled texts": ("label_field", "pair_field", "pad_multiple"),
    "images": (),
}
_FIELD_OPTIONS = ("field", "messages_field", "input_field", "label_field", "pair_field")


@dataclass(frozen=True)
class Inputs:
    sources: list[Source]
    """For training, and for validation if it has its own."""
    options: Options
    """The workload's, with absolute paths and the commit of a data set on the hub."""
    digests: dict[str, str]
    form: str
    """A key of `_USED`. Token ids count as text."""
    keys: tuple[str, ...]
    """Those of a record's values, in the order in which its form lists them."""
    templated: bool = False
    warning: str | None = None

    @property
    def is_corpus(self) -> bool:
        """Whether it is read as the reference models read: as a stream, or as plain pairs."""
        by_record = self.templated or any(self.options.get(key) for key in _RECORD_OPTIONS)
        return self.form in ("text", "pairs") and not by_record


def inputs_of(options: Options, folder: Path = Path()) -> Inputs:
    """Find the data, and tell its form from the options and the first record."""
    located, digests = dict(options), {}
    sources, from_data_sets = [], False
    for key, split, usual in (
        ("data", "split", datasets.TRAIN),
        ("val_data", "val_split", datasets.VALIDATION),
    ):
        if key not in options and split not in options:
            continue
        key = key if key in options else "data"
        name = options[key]
        path = path_from(folder, name)
        is_folder = path.is_dir() and not built_in_name(name, TEXT_NAMES)
        if is_folder and image_folders.holds_images(path):
            source = Source(str(path), "images", (path,), datasets.folder_digest(path))
            located[key], digests[key] = source.name, source.digest
        elif is_folder or (not path.exists() and datasets.is_hub_name(name)):
            if is_folder:
                located[key], version = str(path), datasets.folder_digest(path)
            elif key == "data" or name == options["data"]:
                version = datasets.commit_of(name, located.get("data_revision"))
                located["data_revision"] = version
            else:
                raise InputError(f"val_data: '{name}' is not a file or folder. Use val_split.")
            subset = options.get("subset")
            source = datasets.split_of(located[key], version, subset, options.get(split), usual)
            digests[key], from_data_sets = f"data set:{version}", True
        else:
            if split in options:
                raise InputError(
                    f"{split} needs a data set by name or folder, and {name} is not one"
                )
            source = _with_columns(find(name, TEXT_NAMES, folder), options)
            located[key], digests[key] = source.name, source.digest
        sources.append(source)
    found = _form(Inputs(sources, located, digests, "text", ()))
    _refuse_unused(found, from_data_sets)
    return found


def _named_keys(options: Options) -> list[str]:
    keys = (*_FIELD_OPTIONS, "prompt_field", "completion_field")
    return [options[key] for key in keys if key in options]


def _with_columns(source: Source, options: Options) -> Source:
    """A CSV file is a table if the options or its header say so. Any other is plain text."""
    if Path(source.name).suffix.lower() not in (".csv", ".tsv"):
        return source
    table = replace(source, format="csv")
    renamed = (options["prompt_field"], options["completion_field"]) != (
        Fields.prompt,
        Fields.completion,
    )
    if renamed or any(
        key in options for key in ("task", "format", *_FIELD_OPTIONS, *_RECORD_OPTIONS)
    ):
        return table
    words = tables.header_words(source)
    pairs = ({Fields.prompt, Fields.completion}, {"instruction", "output"})
    fits = words & {Fields.text, *chats.MESSAGE_KEYS} or any(keys <= words for keys in pairs)
    return table if fits else source


def _form(found: Inputs) -> Inputs:
    options, source = found.options, found.sources[0]
    text = options.get("field", Fields.text)
    if options.get("task") == "classification":
        if all(each.format == "images" for each in found.sources):
            return replace(found, form="images")
        _require_tables(
            found,
            "classification needs a table of texts and labels, or folders of images",
        )
        keys = (options.get("label_field", "label"), text, options.get("pair_field"))
        return replace(found, form="labelled texts", keys=tuple(filter(None, keys)))
    if images := [each for each in found.sources if each.format == "images"]:
        raise InputError(f"{images[0].name}: holds images. Set task to classification.")
    if source.format not in tables.FORMATS:
        if options.get("format", "text") != "text":
            _require_tables(found, f"format: {options['format']} needs records")
        is_csv = source.name.lower().endswith((".csv", ".tsv"))
        warning = (
            "has no columns that optlab knows, and is read as plain text. Set field, or "
            "prompt_field and completion_field."
        )
        return replace(found, warning=f"{Path(source.name).name} {warning}" if is_csv else None)

    line, record = tables.first_row(source, _named_keys(options))
    pair = (options["prompt_field"], options["completion_field"])
    messages = options.get("messages_field") or next(
        (key for key in chats.MESSAGE_KEYS if key in record), chats.MESSAGE_KEYS[0]
    )
    alpaca = (
        "instruction" if pair[0] == Fields.prompt else pair[0],
        options.get("input_field", "input"),
        "output" if pair[1] == Fields.completion else pair[1],
    )
    keys_of = {"pairs": pair, "text": (text,), "messages": (messages,), "alpaca": alpaca}
    # A record may fit several forms. The options choose first, and then this order.
    fitting = [form for form, keys in keys_of.items() if {keys[0], keys[-1]} <= record.keys()]
    named = {
        "text": text != Fields.text,
        "messages": "messages_field" in options,
        "alpaca": "input_field" in options,
    }
    wanted = [form for form in named if named[form]]
    if any(options.get(key) for key in _RECORD_OPTIONS):
        wanted += [form for form in fitting if form != "text"]
    form = options.get("format") or next(iter(wanted + fitting), None)
    if form is None:
        raise InputError(
            f"{source.name}:{line}: has neither '{text}', 'messages', 'instruction' and 'output', "
            f"nor '{pair[0]}' and '{pair[1]}'. Its keys are {list(record)}. "
            "Set field, messages_field, or prompt_field and completion_field."
        )
    listed = form == "pairs" and any(chats.is_conversation(record.get(key)) for key in pair)
    templated = (
        form in ("messages", "alpaca") or listed or (form == "pairs" and "template" in options)
    )
    found = replace(found, form=form, keys=keys_of[form], templated=templated)
    if not found.is_corpus:
        _require_tables(found, "records are needed, as in data")
    return replace(found, warning=_doubt(found, record, fitting))


def _doubt(found: Inputs, record: tables.Record, fitting: list[str]) -> str | None:
    """A warning for records that look made for something else than they are read as."""
    name = Path(found.sources[0].name).name
    if found.templated or "format" in found.options or found.options.get("task") == "masked":
        return None
    if found.form == "text" and {"label", "labels"} & record.keys():
        return (
            f"{name} has labels, which a language model ignores: it learns to continue the texts. "
            "To predict the labels, set task to classification."
        )
    if (others := [x for x in fitting if x in ("messages", "alpaca")]) and found.form == "text":
        return (
            f"{name} is read by its '{found.keys[0]}', with a loss on every token. To learn only "
            f"the responses, set format to {others[0]}."
        )
    return None


def _require_tables(found: Inputs, cause: str) -> None:
    for source in found.sources:
        if source.format not in tables.FORMATS:
            raise InputError(f"{source.name}: {cause}. Give JSON, CSV, Parquet or a data set.")


def _refuse_unused(found: Inputs, from_data_sets: bool) -> None:
    options, name = found.options, found.sources[0].name
    for key in dict.fromkeys(key for keys in _USED.values() for key in keys):
        if options.get(key) and key not in _USED[found.form]:
            raise InputError(f"{key} has no effect on {name}, which holds {found.form}. Remove it.")
    for key in () if from_data_sets else _DATA_SET_OPTIONS:
        if key in options:
            raise InputError(f"{key} needs a data set by name or folder, and {name} is not one")
    if options.get("task") == "masked" and found.form != "text":
        raise InputError(f"task: masked needs text, and {name} holds {found.form}. Set field.")
