"""Reading saved weights, and loading those that fit a model."""

import os
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from optlab.errors import UnavailableError
from optlab.nn.earlier_lora import adopt_saved_adapters

FORMAT = 1
FORMAT_KEY = "optlab_checkpoint"
"""Marks a trial's checkpoint, and holds its format."""

NOT_STRICT = "strict=False loads the rest."

_STATE_DICT_KEYS = ("weights", "model", "state_dict", "model_state_dict", "module")
_WRAPPERS = ("module.", "_orig_mod.")


class DamagedCheckpointError(Exception):
    pass


def load_file(path: Path) -> Any:
    """Load a torch.save file on the CPU, with `weights_only=True` and its checksums verified."""
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                # torch writes checksums unless told not to, but never reads them.
                summed = any(member.CRC for member in archive.infolist())
                if summed and archive.testzip():
                    raise zipfile.BadZipFile("a checksum does not match")
        state = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # a corrupt pickle can raise anything
        cause = str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise DamagedCheckpointError(cause) from error
    version = state.get(FORMAT_KEY) if isinstance(state, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise UnavailableError(
            f"{path} is in checkpoint format {version}, and this release reads up to {FORMAT}. "
            "Upgrade optlab."
        )
    return state


class Weights(dict[str, Any]):
    """A `state_dict` from a file."""

    file = "the state_dict"
    is_swapped = False
    """It is from a trial with swapped layers or adapters."""

    def named_as(self, model: nn.Module) -> dict[str, Any]:
        """Without the prefixes of DDP and torch.compile, unless the model has them too."""
        own, weights = model.state_dict().keys(), dict(self)
        for prefix in _WRAPPERS:
            if own.isdisjoint(weights):
                weights = {key.removeprefix(prefix): value for key, value in weights.items()}
        return weights

    def needs_swaps(self, model: nn.Module) -> bool:
        """Whether the model must get its swapped layers and adapters before it can load these."""
        return self.is_swapped and not self.named_as(model).keys() <= model.state_dict().keys()


@dataclass(frozen=True)
class Loaded:
    """How many tensors `load_weights` took, and the names of those that it did not."""

    loaded: int
    missing: list[str]
    misshapen: list[str]
    unknown: list[str]

    @property
    def faults(self) -> str:
        kinds = {
            "of the model's tensors missing": self.missing,
            "in another shape": self.misshapen,
            "that the model does not have": self.unknown,
        }
        return "; ".join(f"{len(x)} {fault}, such as {x[0]}" for fault, x in kinds.items() if x)


def read_weights(path: str | os.PathLike[str]) -> Weights:
    """The weights in a safetensors file, a saved `state_dict` or a checkpoint. No code is run."""
    path = Path(path)
    try:
        found = _read_safetensors(path) if path.suffix == ".safetensors" else load_file(path)
    except DamagedCheckpointError as error:
        raise ValueError(
            f"{path} is damaged, or holds more than tensors and plain values ({error}). "
            "Save it with torch.save(model.state_dict(), path)."
        ) from error
    swapped = False
    if isinstance(found, Mapping):
        swapped = FORMAT_KEY in found and (found["layers"], found["adapter"]) != ("plain", "none")
        found = next(
            (found[key] for key in _STATE_DICT_KEYS if isinstance(found.get(key), Mapping)), found
        )
    if not isinstance(found, Mapping) or not any(isinstance(x, Tensor) for x in found.values()):
        raise ValueError(f"{path} holds no state_dict")
    weights = Weights({str(key): value for key, value in found.items()})
    weights.file, weights.is_swapped = path.name, swapped
    return weights


def load_weights(model: nn.Module, weights: Mapping[str, Any], *, strict: bool = True) -> Loaded:
    """Load a `state_dict`. Unless `strict`, tensors of other names or shapes are passed over."""
    source = weights if isinstance(weights, Weights) else Weights(weights)
    weights = source.named_as(model)
    adopt_saved_adapters(model, weights)
    own = model.state_dict(keep_vars=True)
    unknown = [key for key in weights if key not in own]
    misshapen = [key for key in weights if key in own and _shape(weights[key]) != _shape(own[key])]
    fitting = {key: weights[key] for key in weights.keys() - {*unknown, *misshapen}}
    # Files often hold a tied weight under one of its names alone.
    loaded = {id(own[key]) for key in fitting}
    missing = [key for key in own if key not in weights and id(own[key]) not in loaded]
    report = Loaded(len(fitting), missing, misshapen, unknown)
    if not fitting:
        raise ValueError(f"no tensor of {source.file} fits this model: it has {report.faults}")
    if report.faults and strict:
        raise ValueError(f"{source.file} has {report.faults}. {NOT_STRICT}")
    model.load_state_dict(fitting, strict=False)
    return report


def _shape(value: Any) -> torch.Size | None:
    return value.shape if isinstance(value, Tensor) else None


def _read_safetensors(path: Path) -> dict[str, Tensor]:
    try:
        import safetensors.torch
    except ImportError:
        raise ImportError(f"{path} needs: pip install safetensors") from None
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise DamagedCheckpointError(str(error)) from error
