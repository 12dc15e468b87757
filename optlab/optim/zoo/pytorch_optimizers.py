"""Six optimizers of pytorch-optimizer. Importing this module imports that library."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import pytorch_optimizer as library
from torch import Tensor, nn
from torch.backends import opt_einsum

from optlab.nn.roles import find_roles
from optlab.optim.groups import ParamGroup, Params, decay_groups
from optlab.optim.matrices import Layout
from optlab.optim.regrouping import EARLIER_GROUPS
from optlab.optim.zoo.base import Wrapped, own_random_stream


def _one_sided_groups(limit: str, model: nn.Module, **options: Any) -> list[ParamGroup]:
    """Embeddings and the head get no factor for their longer side, which is the vocabulary."""
    roles = find_roles(model)
    tables = {*roles["embeddings"], *roles["head"]}
    groups = []
    for group in decay_groups(model):
        parts: dict[int | None, list[Tensor]] = {}
        for param in group["params"]:
            is_long = param in tables and param.ndim == 2 and len(param) > param.shape[1]
            width = min(param.shape[1], options[limit]) if is_long else None
            parts.setdefault(width, []).append(param)
        for width, params in parts.items():
            groups.append(group | {"params": params} | ({limit: width} if width else {}))
    return groups


soap_groups = partial(_one_sided_groups, "max_precondition_dim")
kron_groups = partial(_one_sided_groups, "max_size_triangular")


class _NeedsFp32(Wrapped):
    def _step_context(self) -> AbstractContextManager[Any]:
        if any(p.element_size() < 4 for group in self.param_groups for p in group["params"]):
            raise ValueError(
                f"{self} keeps its statistics in the weights' dtype, and 16 bits are too few for "
                "them. Use autocast, or optlab.optim.MasterWeights."
            )
        return nullcontext()


class SOAP(_NeedsFp32, library.SOAP):
    """Adam in the eigenbasis of Shampoo's factors (arXiv 2409.11321). Step 1 only finds a basis."""


class Kron(Wrapped, library.Kron):
    """PSGD with Kronecker factors, which it fits to random vectors (arXiv 1512.04202)."""

    def __init__(
        self,
        params: Params,
        precondition_frequency: int | None = None,
        seed: int = 0,
        **options: Any,
    ) -> None:
        # Without it torch multiplies the factors first, which takes (rows x columns)^2 values.
        if not opt_einsum.is_available():
            raise ImportError('kron needs opt-einsum. Run: pip install "torch-optlab[zoo]"')
        library.Kron.__init__(self, params, **options)
        first = self.param_groups[0]  # The library reads these from it alone.
        first.setdefault("seed", seed)
        if steps := precondition_frequency:
            # It counts up to 1 / probability, which rounding must not push past a whole number.
            first["pre_conditioner_update_probability"] = 1 / max(1, steps - 0.5)
            first["update_counter"] = steps - 1

    def _step_context(self) -> AbstractContextManager[Any]:
        return own_random_stream(self, self.param_groups[0].get("step", 0))


class NorMuon(Wrapped, library.NorMuon):
    """Muon with rows of one size (arXiv 2510.05491), and AdamW for groups without `use_muon`.

    Its updates are as large as AdamW's, so that one lr and one weight decay serve both.
    """

    def __init__(self, params: Params, lr: float, eps: float, **options: Any) -> None:
        # The library fills in only the groups that it is built with, so take its defaults from one.
        filled: ParamGroup = {"params": [nn.Parameter(Tensor(1, 1))], "use_muon": True}
        library.NorMuon.__init__(self, [filled], lr, update_scale="match_rms", **options)
        self._row_eps = filled["eps"]
        self.defaults |= {k: v for k, v in filled.items() if k not in ("params", "use_muon")}
        self.defaults["eps"] = eps
        self.param_groups = []
        for group in params:
            self.add_param_group(group)  # type: ignore[arg-type]

    def add_param_group(self, param_group: ParamGroup) -> None:
        if self.defaults.get("lr") is None:  # the constructor's own group
            return super().add_param_group(param_group)
        if param_group.get("stacked"):
            raise ValueError(
                "normuon would orthogonalise a layer of experts as one matrix. Use compact-muon."
            )
        super().add_param_group({k: v for k, v in param_group.items() if k != EARLIER_GROUPS})
        group = self.param_groups[-1]
        if group.setdefault("use_muon", all(param.ndim >= 2 for param in group["params"])):
            group["eps"] = self._row_eps
            for param in group["params"]:
                Layout().check(param.shape)

    def _momentum_updates(
        self, group: ParamGroup, grads: list[Tensor], buffers: list[Tensor]
    ) -> list[Tensor]:
        """The library writes Nesterov's momentum over the gradients, so it gets copies."""
        grads = [grad.clone() for grad in grads] if group["nesterov"] else grads
        return library.NorMuon._momentum_updates(self, group, grads, buffers)


class AdEMAMix(_NeedsFp32, library.AdEMAMix):
    """AdamW with a second, slow momentum (arXiv 2409.03137)."""


class MARS(Wrapped, library.MARS):
    """AdamW on gradients that are corrected by their last change (arXiv 2411.10438).

    Vectors get plain AdamW, with their group's options in place of the library's separate ones.
    """

    def __init__(self, params: Params, lr: float, **options: Any) -> None:
        library.MARS.__init__(self, params, lr, lr_1d=lr, **options)

    def _step_context(self) -> AbstractContextManager[Any]:
        for group in self.param_groups:
            group["weight_decay_1d"], group["betas_1d"] = group["weight_decay"], group["betas"]
        return nullcontext()


class Lion(Wrapped, library.Lion):
    """The sign of a momentum (arXiv 2302.06675)."""
