"""Verifying that our fused optimizers ran their kernels and kept low-bit state."""

from typing import Any, cast

import torch.distributed as dist
from torch import Tensor

from optlab.catalog.traits import Trait
from optlab.errors import UnavailableError
from optlab.nn.roles import find_head, written_name
from optlab.optim.dtensors import local
from optlab.optim.fused import CompactMuon
from optlab.optim.fused.backends import NATIVE, choose_backend
from optlab.optim.matrices import describe_groups
from optlab.schema.result import Evidence
from optlab.worker.treatments.optimizer import OptimizerTreatment
from optlab.worker.treatments.swaps import note_no_head


class FusedTreatment(OptimizerTreatment):
    def apply(self) -> None:
        # In a user's script "auto" may fall back to plain torch. Here that would time the wrong
        # thing under this label, so it must be asked for by name.
        wanted, device = self.options["backend"], self.run.device
        try:
            name = NATIVE.get(device.type, "torch") if wanted == "auto" else wanted
            self._backend = choose_backend(name, device).name
        except ValueError as error:
            raise UnavailableError(f"{self.choice.label}: {error}") from error
        self._used_before: list[str] = []
        super().apply()

    def state_dict(self) -> dict[str, Any]:
        return {"used": sorted(self._used())}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._used_before = state["used"]

    def _used(self) -> set[str]:
        """The back ends used in this process or, if it took no step, before the checkpoint."""
        used = {name for each in self.optimizers for name in getattr(each, "backends_used", ())}
        return used or set(self._used_before)

    def evidence(self) -> list[Evidence]:
        used = self._used()
        observed = f"the {' and '.join(sorted(used))} back end" if used else "no fused step"
        if used == {"torch"}:
            self.run.recorder.notes.append("It ran the plain torch reference, not a fused kernel.")
        found = [self.saw(f"the {self._backend} back end", observed, used == {self._backend})]
        if Trait.LOW_BIT_STATE in self.choice.traits:
            found.append(self._bits_evidence())
        return [*super().evidence(), *found]

    def _bits_evidence(self) -> Evidence:
        """Both widths are stored as uint8, so only the byte count tells them apart."""
        widths = self.values_of("state_bits")
        values, stored, due, padding = 0, 0, 0, 0
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                for param in group["params"]:
                    if (codes := optimizer.state.get(param, {}).get("momentum_codes")) is None:
                        continue
                    # A shard's codes are as long as the largest shard's, so count over all ranks.
                    values += param.numel()
                    stored += 8 * codes.nbytes
                    due += param.numel() * (group["state_bits"] if len(widths) > 1 else widths[0])
                    padding += 8 if local(codes) is codes else _shard_padding(param, codes)
        observed = f"{stored / values:.2f} bits" if values else "no codes"
        holds = values > 0 and 0 <= stored - due <= padding
        bits = " or ".join(map(str, widths))
        return self.saw(f"{bits} bits for each value of a moment", observed, holds)


class CompactMuonTreatment(FusedTreatment):
    def ready(self) -> None:
        super().ready()
        self._muons = cast(list[CompactMuon], self.optimizers)
        # FSDP2's parameters name their own ranks. Replicas are plain tensors.
        if self.run.has(Trait.DISTRIBUTED) and not self.run.has(Trait.DTENSORS):
            for optimizer in self._muons:
                optimizer.process_group = dist.group.WORLD

    def evidence(self) -> list[Evidence]:
        names = {param: written_name(name) for name, param in self.run.model.named_parameters()}
        groups = self.run.updater.optimizer.param_groups
        self.run.recorder.details["compact_muon"] = describe_groups(groups, names)
        if find_head(self.run.model) is None:
            note_no_head(self)
        # A tensor's count advances only when an orthogonalised update is applied to it.
        states = [state for optimizer in self.optimizers for state in optimizer.state.values()]
        count = sum("rms_codes" not in state and int(state["step"]) > 0 for state in states)
        observed = f"{count} of {len(states)} tensors under Muon, and the rest under AdamW"
        found = [*super().evidence(), self.saw("orthogonalised updates", observed, count > 0)]
        used, ranks = max(each.ranks_used for each in self._muons), self.run.ranks.size
        if used and ranks > 1:
            shared = f"orthogonalisation shared by {ranks} ranks"
            found.append(self.saw(shared, str(used), used == ranks))
        return found


def _shard_padding(param: Tensor, codes: Tensor) -> int:
    """In bits, at most: each shard may lack one row, and half a byte."""
    return 8 * codes.shape[0] * (1 + param.numel() // max(min(param.shape), 1))
