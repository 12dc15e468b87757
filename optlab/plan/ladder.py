"""From a model alone to the set-ups that `optlab estimate` compares."""

import difflib
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from optlab import catalog
from optlab.catalog.host import Host
from optlab.config.document import read_document
from optlab.config.suite import Suite, built_in_suites, load_suite
from optlab.data import hub, locate
from optlab.errors import InputError
from optlab.plan.cells import expand
from optlab.plan.rules import conflicts_of
from optlab.schema.trial import Cell

_CONTEXT = 2048
_TOKENS = 10**6
_WEIGHT_FILES = (".safetensors", ".bin", ".gguf", ".pt", ".pth", ".ckpt")
_LEAN = {"checkpointing": "recompute", "cross_entropy": "chunked"}
_COMPACT = {"optimizer": "compact-adamw", "precision": "bf16-true", **_LEAN}
_LORA = {"precision": "bf16-true", "adapter": "lora"}
LADDER: tuple[dict[str, str], ...] = (
    {},
    {"precision": "bf16-mixed"},
    {"precision": "bf16-mixed", **_LEAN},
    _COMPACT,
    _COMPACT | {"update": "in-backward"},
    _LORA,
    _LORA | _LEAN,
    _LORA | _LEAN | {"layers": "nf4"},
)
"""Each names the axes that are not at their defaults."""
_WITHOUT_BF16 = {"bf16-mixed": "fp16-mixed", "bf16-true": "fp16-lean"}


def cells_to_estimate(
    source: Any, overrides: Sequence[str], host: Callable[[], Host], scratch: Path, backends: Any
) -> tuple[str, list[Cell]]:
    """A title and the cells, of a suite or a model. A model's need `scratch` for their files.

    `host` starts a worker, so it is called only once the source has been found.
    """
    workload = None if isinstance(source, Mapping) else _as_workload(os.fspath(source), scratch)
    if workload is None:
        suite = load_suite(source, overrides, backends)
        return suite.name, expand(suite, host())
    title, document = os.fspath(source), {"workload": workload, "train": {"batch_size": 1}}
    if any(each.lstrip("+ ").startswith(("matrix", "vary")) for each in overrides):
        return title, expand(_load(document, overrides, backends, title), host())
    has_bf16 = "bfloat16" in host().native_dtypes or host().device == "cpu"
    swaps = {} if has_bf16 else _WITHOUT_BF16
    rungs = [{axis: swaps.get(name, name) for axis, name in rung.items()} for rung in LADDER]
    matrix = {axis: [catalog.default(axis).name] for rung in rungs for axis in rung}
    for rung in rungs:
        for axis, name in rung.items():
            matrix[axis] += [name] * (name not in matrix[axis])
    suite = _load(document | {"matrix": matrix}, overrides, backends, title)
    cells = [(_changes(cell), cell) for cell in expand(suite, host()) if not conflicts_of(cell)]
    if "context" not in suite.workloads[0].options:  # it has no logits for each token to chunk
        rungs = [{k: x for k, x in rung.items() if k != "cross_entropy"} for rung in rungs]
    return title, [cell for rung in rungs for changes, cell in cells if changes == rung]


def _changes(cell: Cell) -> dict[str, str]:
    return {axis: choice.name for axis, choice in cell.choices.items() if not choice.is_default}


def _load(document: dict[str, Any], overrides: Sequence[str], backends: Any, name: Any) -> Suite:
    try:
        return load_suite(document, overrides, backends)
    except InputError as error:
        raise InputError(str(error).replace("suite: workload", f"{name}", 1)) from None


def _as_workload(name: str, scratch: Path) -> dict[str, Any] | None:
    """None for a suite, and for what is more like a suite's name than a model's."""
    path = Path(os.path.expanduser(name))
    if name in catalog.techniques("workload") and not path.exists():
        return {"name": name}
    if path.is_file():
        if path.suffix.lower() in _WEIGHT_FILES:
            raise InputError(f"{name}: holds weights. Name the model's folder or its config.json.")
        config = read_document(path).value if path.suffix.lower() == ".json" else None
        if not isinstance(config, dict) or "workload" in config or "matrix" in config:
            return None
        if "model_type" not in config:
            raise InputError(f"{name}: has neither a suite's workload nor a model's model_type")
        folder = path.parent
        if path.name != "config.json":
            (folder := scratch / path.stem).mkdir()
            shutil.copy(path, folder / "config.json")
        return _from_hub(str(folder.absolute()), name, scratch)
    meant = difflib.get_close_matches(name, built_in_suites(), cutoff=0.85)
    names_a_suite = meant or path.suffix.lower() in (".yaml", ".yml", ".json")
    if names_a_suite and not (path / "config.json").exists():
        return None
    return _from_hub(name, name, scratch)


def _from_hub(model: str, label: str, scratch: Path) -> dict[str, Any]:
    """No tokenizer or text is needed, since every token takes the same memory."""
    config = locate.config_of(hub.model(model, refresh=True))
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    positions = config.get("max_position_embeddings") or config.get("n_positions")
    with (tokens := scratch / "tokens.bin").open("wb") as file:
        file.truncate(2 * _TOKENS)
    return {
        "name": "hf",
        "label": label,
        "model": model,
        "pretrained": False,
        "data": str(tokens),
        "val_data": str(tokens),
        "context": min(positions, _CONTEXT) if isinstance(positions, int) else _CONTEXT,
    }
