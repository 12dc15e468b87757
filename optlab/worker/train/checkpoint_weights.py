"""Loading a trial's initial weights, and exporting its final ones."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from optlab.errors import InvalidError, UnavailableError
from optlab.files import file_digest
from optlab.optim.dtensors import gathered
from optlab.worker.train.checkpoint_files import FORMAT_KEY, DamagedCheckpointError, load_file
from optlab.worker.train.dry_run import preserving_state
from optlab.worker.train.run import Run

_STATE_DICT_KEYS = ("weights", "model", "state_dict", "model_state_dict", "module")
_WRAPPERS = ("module.", "_orig_mod.")


def exported_weights(run: Run) -> dict[str, Any]:
    """The weights that evaluation sees, on the CPU: for schedule-free, the averaged ones."""
    with preserving_state(run), run.eagerly(), torch.no_grad(), run.entering("evaluation_context"):
        return tree_map_only(Tensor, _whole_copy, dict(run.updater.whole_weights()))


def _whole_copy(tensor: Tensor) -> Tensor:
    return gathered(tensor).detach().to("cpu", copy=True)


def load_initial_weights(run: Run) -> None:
    """Load `train.init_from` into the plain model, so that casts and swaps start from it.

    A checkpoint with adapters or quantized layers waits in `run.initial_weights` until this
    model has them too.
    """
    if run.cell.train.init_from is None:
        return
    weights, reshaped = _read(Path(run.cell.train.init_from), run.cell.train.init_digest)
    own = run.model.state_dict()
    for prefix in _WRAPPERS:
        if own.keys().isdisjoint(weights):
            weights = {key.removeprefix(prefix): value for key, value in weights.items()}
    if reshaped and not weights.keys() <= own.keys():
        run.initial_weights = weights
    else:
        load_weights(run, weights)


def load_weights(run: Run, weights: dict[str, Any]) -> None:
    name = Path(run.cell.train.init_from or "").name
    own = run.model.state_dict(keep_vars=True)
    unknown = [key for key in weights if key not in own]
    misshapen = [key for key in weights if key in own and _shape(weights[key]) != _shape(own[key])]
    fitting = {key: weights[key] for key in weights.keys() - {*unknown, *misshapen}}
    # Files often hold a tied weight under one of its names alone.
    loaded = {id(own[key]) for key in fitting}
    missing = [key for key in own if key not in weights and id(own[key]) not in loaded]
    faults = "; ".join(
        f"{len(keys)} {fault}, such as {keys[0]}"
        for keys, fault in (
            (missing, "of the model's tensors missing"),
            (misshapen, "in another shape"),
            (unknown, "that the model does not have"),
        )
        if keys
    )
    if not fitting:
        raise InvalidError(f"train.init_from: no tensor of {name} fits this model: it has {faults}")
    if faults and run.cell.train.init_strict:
        raise InvalidError(
            f"train.init_from: {name} has {faults}. train.init_strict: false loads the rest."
        )
    run.model.load_state_dict(fitting, strict=False)
    run.recorder.details["init_from"] = {
        "loaded": len(fitting),
        "missing": missing,
        "misshapen": misshapen,
        "unknown": unknown,
    }
    if faults:
        run.recorder.notes.append(
            f"It took {len(fitting)} tensors from {name}, which has {faults}."
        )


def _shape(value: Any) -> torch.Size | None:
    return value.shape if isinstance(value, Tensor) else None


def _read(path: Path, digest: str | None) -> tuple[dict[str, Any], bool]:
    """The weights in a file, and whether they are of a model with swapped layers or adapters."""
    if file_digest(path) != digest:
        raise UnavailableError(f"train.init_from: {path} changed since the run began. Run again.")
    try:
        found = _read_safetensors(path) if path.suffix == ".safetensors" else load_file(path)
    except DamagedCheckpointError as error:
        raise InvalidError(
            f"train.init_from: {path} is damaged, or holds more than tensors and plain values "
            f"({error}). Save it with torch.save(model.state_dict(), path)."
        ) from error
    reshaped = False
    if isinstance(found, Mapping):
        reshaped = FORMAT_KEY in found and (found["layers"], found["adapter"]) != ("plain", "none")
        found = next(
            (found[key] for key in _STATE_DICT_KEYS if isinstance(found.get(key), Mapping)), found
        )
    if not isinstance(found, Mapping) or not any(isinstance(x, Tensor) for x in found.values()):
        raise InvalidError(f"train.init_from: {path} holds no state_dict")
    return {str(key): value for key, value in found.items()}, reshaped


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        import safetensors.torch
    except ImportError:
        raise UnavailableError(f"train.init_from: {path} needs: pip install safetensors") from None
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise DamagedCheckpointError(str(error)) from error
