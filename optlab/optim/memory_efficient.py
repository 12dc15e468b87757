"""fp32 arithmetic and state for a half-precision model, without master weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.optim import Optimizer

from optlab.optim.dtensors import local
from optlab.optim.groups import ParamGroup, Params
from optlab.optim.half_precision import HALF, AggregateNorm, HalfPrecision, scaled, widened
from optlab.optim.loss_scaler import DynamicLossScaler
from optlab.optim.packing import StateDict
from optlab.optim.per_parameter import PerParameter, sums_over_parameters
from optlab.optim.wrapper import MakeOptimizer, Wrapper


class MemoryEfficientFP16(HalfPrecision, PerParameter):
    """Upcasts one parameter at a time to fp32, updates it there, and rounds it back.

    The inner optimizer sees only fp32, so its arithmetic and state are fp32 and eps does not
    underflow. It saves the 4 bytes per parameter of `MasterWeights`, and the 4 of their gradients.
    The price: an update below half a unit in the last place of the weight is lost.

    Optimizers that need all parameters at once (Prodigy, D-Adaptation) are refused, as are those
    whose `supports_memory_efficient_fp16` is false.

    Args:
        params: Parameters or groups. Group keys reach the inner optimizers.
        make_optimizer: Called once for each parameter, with a list of one group.
        scaler: None means no loss scaling; a non-finite gradient still skips the step.
        aggregate_norm: As for `MasterWeights`.

    Example:
        >>> model = torch.nn.Linear(4, 4).half()
        >>> scaler = DynamicLossScaler()
        >>> optimizer = MemoryEfficientFP16(model.parameters(), torch.optim.AdamW, scaler)
        >>> optimizer.backward(model(torch.ones(4).half()).sum())
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        make_optimizer: MakeOptimizer,
        scaler: DynamicLossScaler | None = None,
        *,
        aggregate_norm: AggregateNorm | None = None,
    ) -> None:
        self._configure(scaler, aggregate_norm)
        super().__init__(params, make_optimizer)

    def _kind(self) -> str:
        return "MemoryEfficientFP16"

    def _build(self, group: ParamGroup) -> Optimizer:
        (param,) = group["params"]
        # Real values for now: some optimizers create their state from them when they are built.
        wide = widened(param) if param.dtype in HALF else param
        optimizer = super()._build({**group, "params": [wide]})
        if (
            isinstance(optimizer, Wrapper)
            or sums_over_parameters(optimizer)
            or not getattr(optimizer, "supports_memory_efficient_fp16", True)
        ):
            raise ValueError(
                f"make_optimizer returned {type(optimizer).__name__}, which cannot update one "
                "parameter at a time in fp32, as MemoryEfficientFP16 needs. Use MasterWeights."
            )
        if wide is not param:
            _free_storage(wide)
        return optimizer

    @contextmanager
    def _using(self, param: Tensor) -> Iterator[Optimizer]:
        optimizer = self._optimizers[param]
        (wide,) = optimizer.param_groups[0]["params"]
        if wide is param:
            yield optimizer
            return
        local(wide).data = local(param).detach().float()
        try:
            yield optimizer
            with torch.no_grad():
                param.copy_(wide)
        finally:
            wide.grad = None
            _free_storage(wide)

    def _inner_with_placeholders(self) -> list[tuple[Optimizer, Tensor | None]]:
        return [(inner, param) for param, inner in self._optimizers.items()]

    def _check_model(self, name: str) -> None:
        for param, inner in self._optimizers.items():
            if param.dtype in HALF and inner.param_groups[0]["params"][0] is param:
                raise RuntimeError(
                    f"the model was cast to half precision after {name} was built. Cast it first."
                )
        super()._check_model(name)

    def _apply(self, multiplier: float, release: bool) -> None:
        for param in self._optimizers:
            if param.grad is None:
                continue
            with self._using(param) as optimizer:
                optimizer.param_groups[0]["params"][0].grad = scaled(param.grad, multiplier)
                optimizer.step()
            if release:
                param.grad = None

    def _save(self) -> StateDict:
        return {**super()._save(), "scaling": self._save_scaling()}

    def _load(self, state_dict: StateDict) -> None:
        self._load_scaling(state_dict["scaling"])
        super()._load(state_dict)


def _free_storage(tensor: Tensor) -> None:
    """Free a tensor's memory. It keeps its shape, and its identity as a key of the state."""
    shard = local(tensor)
    shard.data = shard.new_empty(()).expand(shard.shape)
