"""Q-GaLore: quantized bases, refreshed less often once they converge."""

import math
from typing import Any

import torch
from torch import Tensor

from optlab.optim.galore.adamw8bit import GaLoreAdamW8bit
from optlab.optim.galore.base import ParamState
from optlab.optim.galore.options import PROJECTION_DEFAULTS, Q_GALORE_DEFAULTS
from optlab.optim.galore.quantize import Quantized, dequantize, quantize
from optlab.optim.groups import ParamGroup


class QGaLoreAdamW8bit(GaLoreAdamW8bit):
    """`GaLoreAdamW8bit` with the additions of Q-GaLore (arXiv 2407.08296).

    With `proj_quant`, a basis takes `proj_bits` per value, packed, and 5 bytes per group of
    `proj_group_size`. At each refresh, the signed cosine between the old and the new first singular
    vector joins a queue. Whenever that holds `queue_size` values whose mean reaches
    `cos_threshold`, the parameter's gap is multiplied by `gamma_proj`. These are group keys too.

    `galore_param_groups(model, int8_weights=True)` also stores the projected weights in int8. Each
    step then decodes one, updates it in fp32, and encodes it with stochastic rounding.

    >>> layer = torch.nn.Linear(32, 64)
    >>> optimizer = QGaLoreAdamW8bit(layer.parameters(), lr=0.01, rank=4)
    >>> layer(torch.ones(32)).sum().backward()
    >>> optimizer.step()
    >>> optimizer.state[layer.weight]["right_codes"].nbytes  # 4 x 32 values
    64
    """

    _rule = "q-galore"
    _projection_defaults = PROJECTION_DEFAULTS | Q_GALORE_DEFAULTS

    def state_dict(self) -> dict[str, Any]:
        """Queues are padded with None: torch.distributed.checkpoint needs lists of one length."""
        saved = super().state_dict()
        for group in saved["param_groups"]:
            for index in group["params"]:
                if "cosines" in (state := saved["state"].get(index, {})):
                    padding = [None] * (group["queue_size"] - len(state["cosines"]))
                    saved["state"][index] = state | {"cosines": padding + state["cosines"]}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for state in self.state.values():
            if "cosines" in state:
                state["cosines"] = [cosine for cosine in state["cosines"] if cosine is not None]

    def _store_bases(
        self, bases: dict[str, Tensor], dtype: torch.dtype, state: ParamState, group: ParamGroup
    ) -> None:
        _adapt_gap(bases["left"][:, 0] if "left" in bases else bases["right"][0], state, group)
        if not group["proj_quant"]:
            super()._store_bases(bases, dtype, state, group)
            return
        for side, basis in bases.items():
            stored = quantize(basis, group["proj_bits"], group["proj_group_size"])
            state.update({f"{side}_{part}": value for part, value in stored._asdict().items()})

    def _basis(
        self, side: str, shape: tuple[int, int], state: ParamState, group: ParamGroup
    ) -> Tensor:
        if not group["proj_quant"]:
            return super()._basis(side, shape, state, group)
        stored = Quantized(*(state[f"{side}_{part}"] for part in Quantized._fields))
        count = math.prod(shape)
        return dequantize(stored, group["proj_bits"], group["proj_group_size"], count).view(shape)


def _adapt_gap(vector: Tensor, state: ParamState, group: ParamGroup) -> None:
    gap = state.get("update_proj_gap", group["update_proj_gap"])
    cosines = state.get("cosines", [])
    if state.get("refreshes"):
        cosine = torch.cosine_similarity(state["last_vector"], vector, dim=0).item()
        cosines = [*cosines, cosine][-group["queue_size"] :]
    if (
        len(cosines) == group["queue_size"]
        and sum(cosines) / len(cosines) >= group["cos_threshold"]
    ):
        gap = int(gap * group["gamma_proj"])
    state.update(update_proj_gap=gap, cosines=cosines, last_vector=vector.clone())
