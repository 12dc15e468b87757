"""Muon with 8-bit momentum for hidden matrices, and `CompactAdamW` for everything else."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from optlab.optim.dtensors import local
from optlab.optim.fused import rules
from optlab.optim.fused.backends import choose_backend
from optlab.optim.fused.base import FusedOptimizer, Step, Work
from optlab.optim.fused.batch import Number
from optlab.optim.fused.compact import CompactAdamW
from optlab.optim.fused.muon import polar
from optlab.optim.fused.muon.batches import ROW_AVERAGES, Item, MuonBatch, make_batches
from optlab.optim.fused.muon.ranks import sharing_of
from optlab.optim.fused.plan import GroupTensors, Plan
from optlab.optim.groups import ParamGroup, Params
from optlab.optim.matrices import Layout, compact_muon_groups, describe_groups, warn_of_unknown_head

# The options of a group that its batches are made from.
_SHAPING = ("coefficients", "normalize_rows", "ns_dtype", "workspace_bytes", *Layout._fields)


class CompactMuon(CompactAdamW):
    """Muon (Jordan and others, 2024) for a whole model, in 1.03 bytes of state per hidden weight.

        m = momentum m + (1 - momentum) g
        o = orthogonalize((1 - momentum) g + momentum m),  with its rows balanced
        w = w (1 - lr weight_decay) - lr 0.2 sqrt(max(rows, columns)) o

    Updates are as large as AdamW's, so its lr and weight decay carry over. Embeddings, output
    layers, biases and norms get `CompactAdamW`, with `betas` and `eps`. Given a model, it splits
    fused QKV and gate-up weights, flattens filters and batches experts; `describe` says how.

    In groups of your own, `use_muon` chooses the rule, and `split`, `stacked` and `transposed` say
    how a tensor holds its matrices (see `Layout`). A group without `use_muon` gets Muon, but its
    vectors move to a group of their own. Schedulers that cycle momentum cycle Muon's.

    Args:
        params: A model, or parameters or groups.
        normalize_rows: Gives all outputs of a matrix updates of one size, as NorMuon does, for one
            more float per output.
        coefficients: Of the Newton-Schulz rounds: "polar-express", or "classic" as in torch.
        cautious_decay: Decays only the hidden weights that the update shrinks too.
        ns_dtype: Of those rounds: "bfloat16", "float32", or "auto" for the one that is fast here.
        workspace_bytes: The most memory for Muon's temporaries, unless one tensor needs more.
        process_group: Ranks that have the same weights and gradients at every step, and share the
            work. That of a DistributedDataParallel model, if one is given. FSDP2 needs none.
        rounding, seed, backend: As in `CompactAdamW`.

    Example:
        >>> layers = {"hidden": torch.nn.Linear(8, 16), "head": torch.nn.Linear(16, 2)}
        >>> optimizer = CompactMuon(torch.nn.ModuleDict(layers), lr=1e-3)
        >>> optimizer.describe()["hidden.weight"], optimizer.describe()["head.weight"]
        ('Muon on 16 x 8', 'AdamW')
    """

    def __init__(
        self,
        params: nn.Module | Params,
        lr: Number = 2e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        normalize_rows: bool = True,
        coefficients: str = "polar-express",
        cautious_decay: bool = False,
        ns_dtype: str = "auto",
        workspace_bytes: int = 128 << 20,
        maximize: bool = False,
        state_bits: int = 8,
        rounding: str = "stochastic",
        seed: int = 0,
        backend: str = "auto",
        process_group: Any = None,
    ) -> None:
        self.process_group = process_group
        self._names: dict[Tensor, str] = {}
        # Among the defaults, they would make OneCycleLR cycle them in place of Muon's momentum.
        self._betas = betas
        if isinstance(params, DistributedDataParallel):
            self.process_group, params = process_group or params.process_group, params.module
        if isinstance(params, nn.Module):
            self._names = {param: name for name, param in params.named_parameters()}
            model, params = params, compact_muon_groups(params)
            warn_of_unknown_head("CompactMuon", model)
        elif not isinstance(params, Tensor | set):
            entries: list[Any] = list(params)
            params, bare = entries, [x[1] if isinstance(x, tuple) else x for x in entries]
            # Matrices alone were chosen by the caller. With vectors, they are a whole model's.
            if {x.ndim >= 2 for x in bare if isinstance(x, Tensor)} == {True, False}:
                warn_of_unknown_head("CompactMuon", None)
        defaults: dict[str, Any] = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        defaults.update(momentum=momentum, nesterov=nesterov, maximize=maximize)
        defaults.update(normalize_rows=normalize_rows, cautious_decay=cautious_decay)
        defaults.update(coefficients=coefficients, ns_dtype=ns_dtype)
        defaults.update(workspace_bytes=workspace_bytes)
        defaults.update(state_bits=state_bits, rounding=rounding, seed=seed)
        FusedOptimizer.__init__(self, params, defaults, backend)

    def describe(self, model: nn.Module | None = None) -> dict[str, str]:
        """What updates each tensor. `model` gives the names, if it was built from groups."""
        names = self._names if model is None else {p: name for name, p in model.named_parameters()}
        return describe_groups(self.param_groups, names)

    @property
    def ranks_used(self) -> int:
        """How many ranks shared Muon's work at the last step, or 0 before the first."""
        return max((batch.sharing.size for batch in self._batches), default=0)

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group({"betas": self._betas} | param_group)
        group = self.param_groups.pop()
        parts = [group] if group.get("use_muon") is not None else _divided(group)
        for part in parts:
            _check_group(part, part["params"])
        self.param_groups += parts

    def _rule(self, group: ParamGroup) -> rules.Rule:
        return rules.MUON_MOMENTUM if group["use_muon"] else rules.ADAMW

    def _name_moments(
        self, values: list[Tensor], group: ParamGroup, step: int
    ) -> dict[str, Tensor]:
        if group["use_muon"]:
            return {"momentum_buffer": values[0]}
        return super()._name_moments(values, group, step)

    def _reset_plans(self) -> None:
        super()._reset_plans()
        self._batches: list[MuonBatch] = []
        self._batched_for: list[Any] = []

    def _update(self, step: Step) -> None:
        super()._update(step._replace(work=[w for w in step.work if not w.group["use_muon"]]))
        if step.applied is False:
            return
        wanted = [(work.plan, *map(work.group.get, _SHAPING)) for work in step.work]
        if self._batched_for != [self.process_group, *wanted]:
            self._batches = self._make_batches(step)
            self._batched_for = [self.process_group, *wanted]
        # Autocast would choose the dtype of the products.
        with torch._C._DisableAutocast():
            for batch in self._batches:
                batch.step(step, self.state, self._plan_part, self._run)

    def _make_batches(self, step: Step) -> list[MuonBatch]:
        alike: dict[Any, list[Item]] = {}
        for number, work in enumerate(step.work):
            group = work.group
            _check_group(group, work.tensors.params)
            for index, param in enumerate(work.tensors.params if group["use_muon"] else ()):
                if not param.numel():
                    continue
                self._add_row_averages(param, group)
                sharing, device = sharing_of(param, self.process_group), local(param).device
                key = sharing, device, group["ns_dtype"], group["workspace_bytes"]
                alike.setdefault(key, []).append(Item(work, number, index))
        batches = []
        for (sharing, device, dtype, workspace_bytes), items in alike.items():
            backend = choose_backend(self._requested, device).name
            method = polar.choose_method(dtype, device, backend)
            elements = workspace_bytes // method.dtype.itemsize
            for owned in make_batches(items, sharing, elements):
                batches.append(MuonBatch(owned, sharing, method, elements))
        return batches

    def _plan_part(self, work: Work, tensors: GroupTensors, rounding: str) -> Plan:
        states = [self.state[param] for param in tensors.params]
        options: dict[str, Any] = work.plan.options | {"rounding": rounding}
        return Plan(tensors, states, self._requested, **options)

    def _state_of(self, param: Tensor, group: ParamGroup) -> dict[str, Tensor]:
        state = super()._state_of(param, group)
        self._add_row_averages(param, group)
        return state

    def _add_row_averages(self, param: Tensor, group: ParamGroup) -> None:
        """Every rank keeps all of them, since they are few and their rows may be sharded."""
        if not (group["use_muon"] and group["normalize_rows"]):
            return
        state, device = self.state[param], local(param).device
        _check_row_averages(param, group, state)
        if ROW_AVERAGES not in state:
            rows = _rows(param, group)
            state[ROW_AVERAGES] = torch.zeros(rows, dtype=torch.float32, device=device)
        state[ROW_AVERAGES] = state[ROW_AVERAGES].to(device)

    def _check_saved(self, state_dict: dict[str, Any]) -> None:
        super()._check_saved(state_dict)
        for saved, group in zip(state_dict["param_groups"], self.param_groups, strict=False):
            _check_group(saved, group["params"])
            for index, param in zip(saved["params"], group["params"], strict=False):
                _check_row_averages(param, saved, state_dict["state"].get(index, {}))

    def __getstate__(self) -> dict[str, Any]:
        # A process group cannot be copied. A copy does all of its work itself.
        own = {"_names": self._names, "_betas": self._betas, "process_group": None}
        return super().__getstate__() | own


def _divided(group: ParamGroup) -> list[ParamGroup]:
    """A group of its matrices and one of its vectors, as far as it has them."""
    members: dict[bool, list[int]] = {True: [], False: []}
    for index, param in enumerate(group["params"]):
        members[param.ndim >= 2].append(index)
    keys = [key for key in ("params", "param_names") if key in group]
    return [
        group | {key: [group[key][i] for i in indices] for key in keys} | {"use_muon": use_muon}
        for use_muon, indices in members.items()
        if indices or not (use_muon or group["params"])
    ]


def _check_group(group: ParamGroup, params: list[Tensor]) -> None:
    choices = {"coefficients": list(polar.COEFFICIENTS), "ns_dtype": ["auto", *polar.DTYPES]}
    for name, allowed in choices.items():
        if group[name] not in allowed:
            raise ValueError(f"{name} must be one of {', '.join(allowed)}; got {group[name]!r}")
    if group["momentum"] >= 1:
        raise ValueError(f"momentum must be below 1; got {group['momentum']!r}")
    if group["use_muon"]:
        if group["state_bits"] != 8:
            raise ValueError("state_bits must be 8 for Muon, which trains worse with 4")
        for param in params:
            Layout.of(group).check(param.shape)


def _rows(param: Tensor, group: ParamGroup) -> int:
    return math.prod(Layout.of(group).sizes(param.shape)[:2])


def _check_row_averages(param: Tensor, group: ParamGroup, state: dict[str, Any]) -> None:
    if group["use_muon"] and ROW_AVERAGES in state:
        value, rows = state[ROW_AVERAGES], _rows(param, group)
        if not isinstance(value, Tensor) or (value.dtype, value.shape) != (torch.float32, (rows,)):
            raise ValueError(
                f"state {ROW_AVERAGES!r} of a parameter of shape {tuple(param.shape)} must hold "
                f"{rows} float32 values: it was made for another model or another layout"
            )
