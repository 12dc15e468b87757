"""Hugging Face data sets, by name or folder. A split is copied once into the cache."""

import json
import re
from pathlib import Path
from typing import Any

from optlab.data.cache import Facts, cached_digest, key_of, prepared
from optlab.data.hub import first_line
from optlab.data.source import Source
from optlab.data.tables import progress_options
from optlab.errors import InputError

TRAIN, VALIDATION = ("train",), ("validation", "val", "valid", "dev", "test")


def is_hub_name(name: str) -> bool:
    """Whether it reads as `owner/name`, and not as the path of a file."""
    is_file = re.search(r"\.(jsonl?|ndjson|[ct]sv|parquet|txt|bin|np[yz]|h5|hdf5)$", name.lower())
    return not is_file and bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name))


def files_in(folder: Path) -> list[Path]:
    """Without hidden files, and those that `datasets` adds as it works."""
    paths = (path for path in sorted(folder.rglob("*")) if path.is_file())
    skipped = (".", "__MACOSX", "cache-")
    return [p for p in paths if not any(x.startswith(skipped) for x in p.relative_to(folder).parts)]


def folder_digest(folder: Path) -> str:
    return key_of({p.relative_to(folder).as_posix(): cached_digest(p) for p in files_in(folder)})


def commit_of(name: str, revision: str | None) -> str:
    if revision and re.fullmatch(r"[0-9a-f]{40}", revision):
        return revision
    from huggingface_hub import HfApi

    try:
        return str(HfApi().dataset_info(name, revision=revision).sha)
    except Exception as error:  # Its errors share no base with those of its HTTP client.
        raise InputError(
            f"'{name}' is not a file or folder, and the Hugging Face hub gave no such data set: "
            f"{first_line(error)}. Check the name. Offline, set data_revision to a commit."
        ) from None


def split_of(
    name: str, version: str, subset: str | None, split: str | None, usual: tuple[str, ...]
) -> Source:
    """One split as JSON Lines: `split`, or else the first of `usual` there is, or the only one.

    `name` is an absolute folder with `version` its digest, or a name on the hub with its commit.
    """

    def write(path: Path) -> Facts:
        from rich.progress import track

        try:
            data = _load(name, version, subset, split, usual)
            with path.open("w", encoding="utf-8") as file:
                for record in track(data, **progress_options(name, shown=True)):
                    file.write(json.dumps(record, default=lambda other: None) + "\n")
        except InputError:
            raise
        except Exception as error:  # Those of datasets, Arrow and the hub share no base.
            cause = first_line(error.__cause__ or error)  # type: ignore[arg-type]
            raise InputError(f"{name}: cannot be loaded as a data set: {cause}") from None
        return {}

    key = key_of(["data set", version, subset, split or usual])
    return Source(f"{name}[{split}]" if split else name, "jsonl", (prepared(key, write)[0],), key)


def _load(
    name: str, version: str, subset: str | None, split: str | None, usual: tuple[str, ...]
) -> Any:
    try:
        import datasets
    except ImportError:
        raise InputError(f'{name}: needs datasets. Run: pip install "torch-optlab[hf]"') from None
    folder = Path(name)
    local = folder.is_absolute()
    if not (local and any((folder / x).exists() for x in ("dataset_dict.json", "state.json"))):
        loaded = datasets.load_dataset(
            name, subset, split=split, revision=None if local else version
        )
        if split:
            return loaded
    elif subset:
        raise InputError(f"{name}: was written by save_to_disk, and has no subsets. Remove subset.")
    else:
        loaded = datasets.load_from_disk(name)
    splits = loaded if isinstance(loaded, dict) else {"train": loaded}
    if split:
        instruction = datasets.ReadInstruction.from_spec(split)
        try:
            parts = instruction.to_absolute({key: len(each) for key, each in splits.items()})
        except ValueError as error:
            raise InputError(f"{name}: {error}") from None
        sliced = [(splits[part.splitname], slice(part.from_, part.to)) for part in parts]
        return datasets.concatenate_datasets([x.select(range(len(x))[at]) for x, at in sliced])
    for key in splits if len(splits) == 1 else usual:
        if key in splits:
            return splits[key]
    option = "split" if usual == TRAIN else "val_split"
    raise InputError(f"{name}: has the splits {', '.join(splits)}. Set {option} to one of them.")
