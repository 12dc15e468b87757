"""The format of a wrapper's `state_dict`: a header, and all of it in `state` and `param_groups`.

`torch.distributed.checkpoint` keeps those two keys alone, and loads only the names that a new
optimizer has as well. So master weights are saved as their parameters' state, where they are
sharded like them, and all the small rest as one value in the first group.
"""

import io
import zlib
from typing import Any

import torch

from optlab.optim.groups import ParamGroup

StateDict = dict[str, Any]

MASTER = "master_weight"
PACKED = "optlab_wrapper"
_STANDARD = {"state", "param_groups"}
_VERSION = 1


def header(kind: str, groups: list[ParamGroup]) -> StateDict:
    shapes = [[list(param.shape) for param in group["params"]] for group in groups]
    return {"version": _VERSION, "kind": kind, "shapes": shapes}


def check_header(saved: StateDict | None, kind: str, groups: list[ParamGroup]) -> None:
    """Refuse a state that a wrapper of this kind, with these groups, cannot load."""
    if saved is not None and saved["version"] > _VERSION:
        raise ValueError("state_dict comes from a newer optlab; upgrade to load it")
    if saved is None or saved["kind"] != kind:
        source = saved["kind"] if saved else "another optimizer"
        raise ValueError(f"state_dict was saved by {source}, not by {kind}")
    if saved["shapes"] != header(kind, groups)["shapes"]:
        raise ValueError(
            "state_dict was saved for other parameters: their groups, number or shapes differ"
        )


def is_standard(state_dict: StateDict) -> bool:
    return state_dict.keys() >= _STANDARD


def is_packed(state_dict: StateDict) -> bool:
    return any(isinstance(group.get(PACKED), bytes) for group in state_dict.get("param_groups", ()))


def pack(state_dict: StateDict, live_groups: list[ParamGroup]) -> StateDict:
    """The same content under the two standard keys."""
    file = io.BytesIO()
    torch.save({key: value for key, value in state_dict.items() if key not in _STANDARD}, file)
    pairs = zip(live_groups, state_dict["param_groups"], strict=True)
    groups = [{**live, **saved} for live, saved in pairs]
    groups[0][PACKED] = zlib.compress(file.getvalue())
    state = state_dict["state"]
    if any(MASTER in each for key, each in state.items() if isinstance(key, int)):
        # torch wants state for every parameter or for none, and plain SGD has none in fp32.
        state = {index: {} for group in groups for index in group["params"]} | state
    return {"state": state, "param_groups": groups}


def unpack(state_dict: StateDict) -> StateDict:
    """Undo `pack`, and number the parameters again where torch has named them."""
    state, groups, count = dict(state_dict["state"]), [], 0
    numbered = {}
    for group in state_dict["param_groups"]:
        indices = list(range(count, count := count + len(group["params"])))
        for index, name in zip(indices, group["params"], strict=True):
            if own := state.pop(name, None):
                numbered[index] = own
        groups.append({k: v for k, v in group.items() if k != PACKED} | {"params": indices})
    rest = state_dict
    if "wrapper" not in state_dict:
        file = io.BytesIO(zlib.decompress(state_dict["param_groups"][0][PACKED]))
        rest = torch.load(file, map_location="cpu", weights_only=True)
    return {**rest, "state": state | numbered, "param_groups": groups}
