"""fp32 master weights for an fp16 or bf16 model."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from optlab.optim.dtensors import is_sharded
from optlab.optim.groups import ParamGroup, Params
from optlab.optim.half_precision import HALF, AggregateNorm, HalfPrecision, scaled
from optlab.optim.linked_group import LinkedGroup
from optlab.optim.loss_scaler import DynamicLossScaler
from optlab.optim.master_copy import MasterCopy
from optlab.optim.master_layout import MasterLayout
from optlab.optim.model_changes import check_storage
from optlab.optim.packing import StateDict
from optlab.optim.regrouping import regroup
from optlab.optim.wrapper import MakeOptimizer, Wrapper, build_inner, load_inner

_Master = MasterCopy  # Its name in optimizers that were pickled whole.


class MasterWeights(HalfPrecision):
    """Runs any optimizer on fp32 copies of a half-precision model's weights.

    Updates too small for fp16 or bf16 add up in the copies, which are rounded into the model after
    each step (Micikevicius et al., 2018, arXiv 1710.03740). They take 4 bytes per half-precision
    parameter beside the inner optimizer's state, and their gradients 4 more during `step`.
    Parameters that are fp32 already are updated in place.

    Args:
        params: Parameters or groups. Group keys reach the inner optimizer.
        make_optimizer: Called once with the copies: in groups if `params` has groups, else a list.
        scaler: For fp16. None means no loss scaling; a non-finite gradient still skips the step.
        flatten: Keep one flat copy per device and group, for fewer and larger kernels. A parameter
            without a gradient keeps its value, but its moments decay.
        aggregate_norm: Turns this rank's gradient norm into that of all ranks, for a model that is
            split by hand. It also makes all ranks skip together. DTensors and DDP need none.
        check_finite: False, for bf16, spares each step a wait for the device. A non-finite gradient
            then reaches the weights, as under any plain optimizer. A scaler needs the check.

    Example:
        >>> model = torch.nn.Linear(4, 4).half()
        >>> optimizer = MasterWeights(model.parameters(), torch.optim.AdamW, DynamicLossScaler())
        >>> optimizer.backward(model(torch.ones(4).half()).sum())
        >>> norm = optimizer.clip_grad_norm(1.0)
        >>> optimizer.step()
    """

    _inner: Optimizer

    def __init__(
        self,
        params: Params,
        make_optimizer: MakeOptimizer,
        scaler: DynamicLossScaler | None = None,
        flatten: bool = False,
        *,
        aggregate_norm: AggregateNorm | None = None,
        check_finite: bool = True,
    ) -> None:
        if not isinstance(flatten, bool):
            raise ValueError(f"flatten must be True or False, not {flatten!r}")
        if scaler is not None and not check_finite:
            raise ValueError("a scaler needs check_finite=True, to know when to lower the scale")
        self._configure(scaler, aggregate_norm)
        self.check_finite = check_finite
        self.flatten = flatten
        self._masters: list[MasterCopy] = []
        self._make_optimizer = make_optimizer
        if not isinstance(params, Tensor):
            params = list(params)  # type: ignore[assignment]
            self._grouped = any(isinstance(entry, dict) for entry in params)
        super().__init__(params)
        del self._make_optimizer  # Often a lambda, which would stop this object being pickled.

    def inner_optimizers(self) -> list[Optimizer]:
        return [self._inner]

    def master_params(self) -> list[Tensor]:
        """The fp32 copies. A parameter that is fp32 itself has none."""
        return [master.tensor for master in self._masters]

    def _kind(self) -> str:
        return "MasterWeights(flatten=True)" if self.flatten else "MasterWeights"

    def _wrap(self, groups: list[ParamGroup]) -> list[LinkedGroup]:
        masters: list[MasterCopy] = []
        copies = [self._copy_group(group, masters) for group in groups]
        first = len(self.param_groups) - len(groups)
        # torch wants names in all groups or in none, and an empty group has none.
        named = any("param_names" in g for g in (self._inner.param_groups if first else copies))
        for group in copies:
            given = group.pop("param_names", [""] * len(group["params"]))
            group.update({"param_names": given} if named else {})
        if self._ready:
            self._inner.add_param_group(copies[0])
        else:
            self._inner = build_inner(self._make_optimizer, self._as_given(copies))
            _check_inner(self._inner, self.flatten)
        self._masters += masters

        # The groups follow the inner optimizer's, since a factory may form its own.
        sources: dict[Tensor, list[Tensor]] = {master.tensor: master.params for master in masters}
        names = {
            param: name
            for group in groups
            for param, name in zip(group["params"], group.get("param_names", ()), strict=False)
        }
        linked = []
        for index, inner in enumerate(self._inner.param_groups[first:], first):
            params = [param for each in inner["params"] for param in sources.get(each, [each])]
            own = {"param_names": [names.get(param, "") for param in params]} if names else {}
            linked.append(LinkedGroup({"params": params, **own}, [(self._inner, index)]))
        return linked

    def _relink(self, layout: list[list[int]], options: list[ParamGroup]) -> None:
        regroup(self._inner, layout, options)
        masters = {master.params[0]: master for master in self._masters}
        self._masters = [masters[param] for param in self._params() if param in masters]
        self.param_groups = [
            LinkedGroup(group, [(self._inner, index)])
            for index, group in enumerate(self.param_groups)
        ]

    def _as_given(self, copies: list[ParamGroup]) -> list[Any]:
        return copies if self._grouped else copies[0]["params"]

    def _copy_group(self, group: ParamGroup, masters: list[MasterCopy]) -> ParamGroup:
        options = {key: value for key, value in group.items() if key != "param_names"}
        halves = [param for param in group["params"] if param.dtype in HALF]
        if not self.flatten:
            own = {param: MasterCopy([param], flat=False) for param in halves}
            masters += own.values()
            params = [own[p].tensor if p in own else p for p in group["params"]]
            return {**group, "params": params}
        if group.get("rank") is not None:
            raise ValueError("flatten leaves no matrix for a group with a rank to project")
        by_device = defaultdict(list)
        for param in halves:
            if is_sharded(param):
                raise ValueError("flatten cannot join sharded (DTensor) parameters; switch it off")
            by_device[param.device].append(param)
        flats = [MasterCopy(params, flat=True) for params in by_device.values()]
        masters += flats
        wide = [param for param in group["params"] if param.dtype not in HALF]
        return {**options, "params": [master.tensor for master in flats] + wide}

    def _check_model(self, name: str) -> None:
        super()._check_model(name)
        halves = {param for param in self._params() if param.dtype in HALF}
        copied = {param for master in self._masters for param in master.params}
        if halves != copied or not all(master.fits() for master in self._masters):
            raise RuntimeError(
                f"the model was resized, cast or moved after {name} was built, so the copies no "
                "longer match its half-precision weights. Change the model first."
            )
        check_storage(name, [*halves, *(param.grad for param in halves)])

    def _apply(self, multiplier: float, release: bool) -> None:
        wide = [p for p in self._params() if p.dtype not in HALF and p.grad is not None]
        for param in wide:
            param.grad = scaled(param.grad, multiplier)  # type: ignore[arg-type]
        idle = []
        try:
            for master in self._masters:
                master.read_model()
                idle += master.take_gradients(multiplier, release)
            self._inner.step()
        finally:
            for tensor in self.master_params() + (wide if release else []):
                tensor.grad = None
        for part, before in idle:
            part.copy_(before)
        for master in self._masters:
            master.write_model()

    @torch.no_grad()
    def _switch(self, mode: str) -> None:
        for master in self._masters:
            master.read_model()
        getattr(self._inner, mode)()
        for master in self._masters:
            master.write_model()

    def _layout(self) -> MasterLayout:
        return MasterLayout(self.param_groups, self._inner, self._masters)

    def _states(self) -> dict[Tensor, Any]:
        return self._layout().states()

    def _saved_states(self) -> dict[Tensor, Any]:
        return self._layout().saved_states()

    def _fold(self, saved: StateDict) -> StateDict:
        return self._layout().fold(saved)

    def _unfold(self, folded: StateDict) -> StateDict:
        return self._layout().unfold(folded)

    @torch.no_grad()
    def _save(self) -> StateDict:
        for master in self._masters:
            master.read_model()
        return {
            **self._inner.state_dict(),
            "master_weights": [tensor.detach() for tensor in self.master_params()],
            "scaling": self._save_scaling(),
        }

    @torch.no_grad()
    def _load(self, state_dict: StateDict) -> None:
        saved = state_dict.pop("master_weights")
        self._layout().check_shapes([list(tensor.shape) for tensor in saved])
        self._load_scaling(state_dict.pop("scaling"))
        load_inner(self._inner, state_dict)
        for master, values in zip(self._masters, saved, strict=True):
            master.tensor.copy_(values)
            master.write_model()


def _check_inner(optimizer: Optimizer, flatten: bool) -> None:
    name = type(optimizer).__name__
    if isinstance(optimizer, Wrapper):
        raise ValueError(
            f"make_optimizer returned {name}, which cannot work on master weights: no backward "
            "pass reaches them. To step in backward, put MasterWeights inside InBackward."
        )
    # These would run on a vector without complaint, as some other algorithm.
    families = " ".join(cls.__name__.lower() for cls in type(optimizer).__mro__)
    needs_shapes = any(word in families for word in ("adafactor", "galore", "muon", "shampoo"))
    if flatten and not getattr(optimizer, "supports_flat_params", not needs_shapes):
        raise ValueError(f"flatten hides the shapes that {name} needs. Drop either.")
