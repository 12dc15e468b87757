"""Base class of the GaLore optimizers: the step loop, the basis refresh and the state dict."""

import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from optlab.optim.dtensors import is_sharded
from optlab.optim.galore.int8_tensor import Int8Weight
from optlab.optim.galore.options import PROJECTION_DEFAULTS, RULES, Validator, check_options
from optlab.optim.galore.subspace import Subspace, basis_shapes, rank_for
from optlab.optim.galore.svd import exact_svd, randomized_svd
from optlab.optim.groups import ParamGroup, Params
from optlab.optim.model_changes import check_model
from optlab.optim.state import load_state_exactly, run_closure

FORMAT = 1
ParamState = dict[str, Any]


@dataclass(frozen=True)
class Projection:
    """One matrix that has a basis, as `GaLoreOptimizer.projections` reports it."""

    shape: tuple[int, ...]
    rank: int
    steps: int
    refreshes: int
    update_proj_gap: int


def is_projected(param: Tensor, group: ParamGroup) -> bool:
    """A rank applies to the matrices of its group; other shapes take the plain update."""
    return group.get("rank") is not None and param.ndim == 2 and param.numel() > 0


class GaLoreOptimizer(Optimizer):
    """Runs an update rule on low-rank projections of gradients (arXiv 2403.03507).

    The projection options are keys of a parameter group, or keyword arguments that serve as
    defaults. They appear only in groups that are projected: those with a `rank`, and without
    `"project": False`. A subclass supplies `_update`.
    """

    _rule: ClassVar[str]
    _rules: ClassVar[dict[str, Validator]] = RULES
    _projection_defaults: ClassVar[dict[str, Any]] = PROJECTION_DEFAULTS

    def __init__(self, params: Params, defaults: dict[str, Any], projection: dict[str, Any]):
        if unknown := sorted(projection.keys() - self._projection_defaults.keys()):
            known = ", ".join([*defaults, *self._projection_defaults])
            raise ValueError(f"{type(self).__name__} has no option {unknown[0]}; it takes {known}")
        check_options(defaults | projection, self._rules)
        self.projection_defaults = self._projection_defaults | projection
        self.skipped_steps = 0
        items: Any = params if isinstance(params, Tensor | set) else list(params)
        # `create` passes "auto" by default. In galore-torch's groups, no rank means no projection.
        if projection.get("rank") == "auto" and any(_has_rank(item) for item in items):
            self.projection_defaults["rank"] = None
        super().__init__(items, defaults)
        # With `param_offset`, this optimizer has only part of a model, maybe without the matrices.
        if not any("param_offset" in group for group in self.param_groups):
            _check_something_is_projected([self])

    @staticmethod
    def reconcile_shares(earlier: list[Optimizer], added: list[Optimizer]) -> None:
        """For wrappers with one optimizer per parameter: choose ranks as a single one would."""
        old, new = (
            [o for o in part if isinstance(o, GaLoreOptimizer)] for part in (earlier, added)
        )
        if any(share._has_own_rank() for share in old or new):
            for share in new:
                if share.projection_defaults["rank"] == "auto":
                    share.projection_defaults["rank"] = None
                    for group in filter(_has_rank, share.param_groups):
                        group["rank"] = None
        if not earlier:
            _check_something_is_projected(new)

    def _has_own_rank(self) -> bool:
        return self.projection_defaults["rank"] is None and any(map(_has_rank, self.param_groups))

    def __getstate__(self) -> dict[str, Any]:
        own = {"projection_defaults": self.projection_defaults, "skipped_steps": self.skipped_steps}
        return super().__getstate__() | own

    def add_param_group(self, param_group: ParamGroup) -> None:
        super().add_param_group(param_group)
        group = self.param_groups.pop()  # a refused group must not stay behind
        rank = group.get("rank", self.projection_defaults["rank"])
        if rank is not None and group.get("project", True):
            group = self.projection_defaults | group
        else:
            group = {key: value for key, value in group.items() if key != "rank"}
        check_options(group, self._rules)
        self._check_group(group)
        # As in torch, the caller's own dictionary becomes the live group.
        param_group.pop("rank", None)
        param_group.update(group, galore_rule=self._rule, galore_format=FORMAT)
        self.param_groups.append(param_group)

    def _check_group(self, group: ParamGroup) -> None:
        for param in group["params"]:
            if param.is_complex():
                raise ValueError("params holds a complex tensor, which GaLore does not support")
            if not is_projected(param, group):
                continue
            if is_sharded(param):
                raise ValueError("rank needs whole matrices, and these are sharded; use DDP")
            if group["int8_weights"] and not isinstance(param, Int8Weight):
                raise ValueError(
                    "int8_weights is set, but the optimizer was given float weights. Build the "
                    "groups with galore_param_groups(model, int8_weights=True)"
                )

    def _indexed(self) -> Iterator[tuple[int, Tensor, ParamGroup]]:
        """Each parameter with its index in the whole model, which seeds its random numbers."""
        count = 0
        for group in self.param_groups:
            for index, param in enumerate(group["params"], group.get("param_offset", count)):
                yield index, param, group
            count += len(group["params"])

    def projections(self) -> list[Projection]:
        """The matrices that have been projected so far."""
        found = []
        for _, param, group in self._indexed():
            state = self.state.get(param, {})
            if "refreshes" in state:
                counts = state["rank"], state["step"], state["refreshes"], _gap(state, group)
                found.append(Projection(tuple(param.shape), *counts))
        return found

    @torch._disable_dynamo  # It would compile again for each step count.
    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient.

        A step that would refresh a basis is skipped whole if any gradient is NaN or infinite.
        """
        loss = run_closure(closure)
        check_model(self, type(self).__name__)
        work = [
            (index, param, param.grad, group)
            for index, param, group in self._indexed()
            if param.grad is not None and param.numel() > 0
        ]
        grads = [grad for _, _, grad, _ in work]
        if any(grad.is_sparse for grad in grads):
            raise RuntimeError("GaLore needs dense gradients; build embeddings with sparse=False")
        # The check waits for the device, so it runs only where the SVD would wait anyway.
        if any(self._needs_refresh(param, group) for _, param, _, group in work) and not _finite(
            grads
        ):
            self.skipped_steps += 1
            message = "GaLore skipped a step, because a gradient is NaN or infinite"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return loss
        with ExitStack() as stack:
            # A step from a gradient hook may run inside the forward pass's autocast.
            for device in {grad.device.type for grad in grads}:
                if torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            for item in work:
                self._step_one(*item)
        return loss

    def _needs_refresh(self, param: Tensor, group: ParamGroup) -> bool:
        if not is_projected(param, group):
            return False
        state = self.state.get(param, {})
        return "refreshes" not in state or state["step"] % _gap(state, group) == 0

    def _step_one(self, index: int, param: Tensor, grad: Tensor, group: ParamGroup) -> None:
        state = self.state[param]
        step = state.setdefault("step", 0)
        dtype = self._working_dtype(param)
        weight = param.decode(dtype) if isinstance(param, Int8Weight) else param.to(dtype)
        grad = grad.to(dtype)
        subspace, postponed = Subspace(), False
        if is_projected(param, group):
            shapes = basis_shapes(param.shape, group["rank"], group["proj_type"])
            if self._needs_refresh(param, group):
                # Zeros have no singular vectors. A first basis is stored even so, since
                # torch.distributed.checkpoint learns the state's layout from such a step.
                postponed = _is_zero(grad)
                if not postponed or "refreshes" not in state:
                    self._refresh(index, grad, list(shapes), state, group)
                    state["refreshes"] = state.get("refreshes", 0) + (not postponed)
            bases = {s: self._basis(s, shapes[s], state, group).to(dtype) for s in shapes}
            subspace = Subspace(**bases, scale=group["scale"])
        state["step"] = step + 1
        self._update(weight, subspace.project(grad), subspace, state, group)
        if postponed:
            state["step"] = step  # The refresh stays due.
        if isinstance(param, Int8Weight):
            stochastic = group.get("stochastic_round", True)
            generator = _stream("round", index, step, group, param.device) if stochastic else None
            param.encode_(weight, generator)
        elif weight is not param:
            param.copy_(weight)

    def _refresh(
        self, index: int, grad: Tensor, sides: list[str], state: ParamState, group: ParamGroup
    ) -> None:
        rank = rank_for(grad.shape, group["rank"])
        if group["svd"] == "exact":
            left, right = exact_svd(grad, rank)
        else:
            generator = _stream("sketch", index, state["step"], group, grad.device)
            left, right = randomized_svd(grad, rank, generator)
        bases = {side: left if side == "left" else right for side in sides}
        self._store_bases(bases, grad.dtype, state, group)
        state["rank"] = rank

    def _working_dtype(self, param: Tensor) -> torch.dtype:
        """The dtype of the arithmetic, and of state that is not quantized."""
        # In half precision a small update would vanish before stochastic rounding could see it.
        return torch.float32 if isinstance(param, Int8Weight) else param.dtype

    def _store_bases(
        self, bases: dict[str, Tensor], dtype: torch.dtype, state: ParamState, group: ParamGroup
    ) -> None:
        state.update({f"{side}_basis": basis.to(dtype) for side, basis in bases.items()})

    def _basis(
        self, side: str, shape: tuple[int, int], state: ParamState, group: ParamGroup
    ) -> Tensor:
        return state[f"{side}_basis"]

    def _update(
        self, weight: Tensor, grad: Tensor, subspace: Subspace, state: ParamState, group: ParamGroup
    ) -> None:
        """Move `weight`, given its projected gradient. `state["step"]` counts this step."""
        raise NotImplementedError

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load what `state_dict()` gave, keeping every dtype and bit."""
        load_state_exactly(self, state_dict, self._check_saved)

    def _check_saved(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["param_groups"]:
            if group.get("galore_format", FORMAT) > FORMAT:
                raise ValueError(
                    f"state_dict has GaLore format {group['galore_format']}, and this release "
                    f"reads up to {FORMAT}; upgrade optlab"
                )
            if group.get("galore_rule") != self._rule:
                raise ValueError(f"state_dict was not saved by optlab's {type(self).__name__}")


def decay_weight(weight: Tensor, lr: Tensor | float, group: ParamGroup) -> None:
    # Not a product with 1 - lr * weight_decay: that factor rounds the same way at every step.
    if not group["weight_decay"]:
        return
    if isinstance(lr, Tensor):
        weight.addcmul_(weight, lr, value=-group["weight_decay"])
    else:
        weight.add_(weight, alpha=-lr * group["weight_decay"])


def _check_something_is_projected(shares: list[GaLoreOptimizer]) -> None:
    groups = [group for share in shares for group in share.param_groups]
    if any(is_projected(param, group) for group in groups for param in group["params"]):
        return
    if any(map(_has_rank, groups)):
        raise ValueError(
            "rank is set, but none of its parameters is a matrix, so nothing would be "
            "projected; pass the 2-D weights of linear layers, and do not flatten them"
        )
    warnings.warn(
        f"{type(shares[0]).__name__} projects nothing, because no group has a rank; pass rank=, "
        "or build the groups with galore_param_groups",
        stacklevel=4,
    )


def _has_rank(item: Any) -> bool:
    return isinstance(item, dict) and item.get("rank") is not None


def _gap(state: ParamState, group: ParamGroup) -> int:
    """Steps between refreshes. Q-GaLore keeps a growing one for each parameter."""
    return int(state.get("update_proj_gap") or group["update_proj_gap"])


def _stream(
    purpose: str, index: int, step: int, group: ParamGroup, device: torch.device
) -> torch.Generator:
    """A generator seeded only by these arguments, so that checkpoints need not save its state."""
    name = f"{purpose} {group.get('seed', 0)} {index} {step}"
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def _is_zero(grad: Tensor) -> bool:
    return not torch.stack(grad.aminmax()).any()


def _finite(grads: list[Tensor]) -> bool:
    # The extremes carry any NaN or infinity, and unlike a sum or a norm they cannot overflow.
    return all(torch.stack(grad.aminmax()).isfinite().all() for grad in grads)
