"""AdamW, Lion and SGD with 8-bit or 4-bit state, decoded, updated and encoded in one pass."""

import math
from typing import Any

import torch
from torch import Tensor

from optlab.optim.dtensors import local
from optlab.optim.fused import reference, rules, shards, torch_state
from optlab.optim.fused.base import FusedOptimizer, Step
from optlab.optim.fused.batch import Call, Number
from optlab.optim.fused.format import Field, adam_fields, momentum_fields
from optlab.optim.fused.options import check_options
from optlab.optim.fused.rounding import tensor_key
from optlab.optim.fused.storage import check_allocated
from optlab.optim.groups import ParamGroup, Params


class CompactOptimizer(FusedOptimizer):
    """An optimizer whose groups are independent, and whose moments are stored as codes."""

    def _rule(self, group: ParamGroup) -> rules.Rule:
        raise NotImplementedError

    def _call(self, group: ParamGroup, lr: Number, factor: Number, skip: Tensor | None) -> Call:
        raise NotImplementedError

    def _name_moments(
        self, values: list[Tensor], group: ParamGroup, step: int
    ) -> dict[str, Tensor]:
        raise NotImplementedError

    def _fields(self, group: ParamGroup) -> tuple[Field, ...]:
        storage = self._rule(group).storage
        if storage == "none":
            return ()
        return (adam_fields if storage == "adam" else momentum_fields)(group["state_bits"])

    def _update(self, step: Step) -> None:
        for work in step.work:
            group = work.group
            factor = -step.factor if group["maximize"] else step.factor
            call = self._call(group, step.scalars.of(group["lr"]), factor, step.skip)
            self._run(work, self._rule(group), call)

    def moments(self, param: Tensor) -> dict[str, Tensor]:
        """A parameter's moments (its local shard's, if sharded) in fp32, under torch's names.

        Empty before its first step.
        """
        group = next((g for g in self.param_groups if any(p is param for p in g["params"])), None)
        if group is None:
            raise ValueError("param is not one of this optimizer's parameters")
        return self._moments(param, group)

    def _moments(self, param: Tensor, group: ParamGroup) -> dict[str, Tensor]:
        rule, bits, weights = self._rule(group), group["state_bits"], local(param)
        state = {key: local(value) for key, value in self.state.get(param, {}).items()}
        if not rule.slots or rule.slots[0] not in state:
            return {}
        check_allocated(state.values(), "a state tensor")
        blocks = reference.decode(rule, reference.cut(rule, state, bits, 0, weights.numel()), bits)
        values = [block.flatten()[: weights.numel()].view_as(weights) for block in blocks]
        return self._name_moments(values, group, int(state["step"]))

    @torch.no_grad()
    def torch_state_dict(self) -> dict[str, Any]:
        """The state, in fp32, as `torch.optim.AdamW` or `SGD` loads it. It shares no memory."""
        saved, states = self.state_dict()["param_groups"], {}
        groups = list(map(torch_state.group_for_torch, saved))
        for indices, group in zip(saved, self.param_groups, strict=True):
            for index, param in zip(indices["params"], group["params"], strict=True):
                moments = self._moments(param, group)
                if not moments or not (step := int(self.state[param]["step"])):
                    continue
                states[index] = {k: torch_state.like_param(v, param) for k, v in moments.items()}
                if self._rule(group) is rules.ADAMW:
                    states[index]["step"] = torch.tensor(step, dtype=torch.float32, device="cpu")
        return {"state": states, "param_groups": groups}

    @torch.no_grad()
    def load_torch_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Continue from the `state_dict()` of `torch.optim.AdamW` or `SGD`.

        Its options replace these groups', but `state_bits`, `rounding` and `seed` stay. A state
        that does not fit, or an option that has no counterpart, is refused, and nothing changes.
        """
        groups = torch_state.groups_from_torch(state_dict, self.param_groups)
        states, offset = {}, 0
        for saved, group in zip(groups, self.param_groups, strict=True):
            rule, members = self._rule(saved), zip(saved["params"], group["params"], strict=True)
            for number, (index, param) in enumerate(members, saved.get("param_offset", offset)):
                theirs = state_dict["state"].get(index, {})
                if not rule.slots or all(value is None for value in theirs.values()):
                    continue
                step, moments = torch_state.saved_moments(theirs, param, rule)
                state = {
                    field.name: shards.new_state(param, field) for field in self._fields(saved)
                }
                states[index] = state = state | {"step": torch.tensor(step, device=param.device)}
                key = tensor_key(saved["seed"], number)
                torch_state.write_codes(state, rule, saved, key, moments)
            offset += len(group["params"])
        self.load_state_dict({"state": states, "param_groups": groups})


class CompactAdamW(CompactOptimizer):
    """`torch.optim.AdamW` (Loshchilov and Hutter, arXiv 1711.05101) in 2.06 bytes of state.

        m = beta1 m + (1 - beta1) g
        v = beta2 v + (1 - beta2) g^2
        w = w (1 - lr weight_decay) - lr m_hat / (sqrt(v_hat) + eps)

    The arithmetic is fp32 whatever the parameters' dtype. There is no AMSGrad. `foreach`, `fused`
    and `capturable` are accepted and change nothing: the step is always fused and capturable.

    Args:
        state_bits: 8, or 4 for 1.06 bytes of state and a noisier update.
        rounding: How bf16 and fp16 weights take an update: "stochastic"; "correction", which keeps
            eight more bits of each weight in one more byte; or "nearest", which loses small steps.
        seed: Of the rounding noise. Data-parallel replicas must share it.
        backend: "auto", "triton", "cpu" or "torch"; or "cpu-avx512", "cpu-avx2", "cpu-portable".

    Example:
        >>> weight = torch.nn.Parameter(torch.ones(256, dtype=torch.bfloat16))
        >>> optimizer = CompactAdamW([weight], lr=1e-3)
        >>> weight.sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_bits: int = 8,
        rounding: str = "stochastic",
        seed: int = 0,
        backend: str = "auto",
    ) -> None:
        check_options({"amsgrad": amsgrad, "differentiable": differentiable})
        defaults: dict[str, Any] = {"lr": lr, "betas": betas, "eps": eps}
        defaults.update(weight_decay=weight_decay, maximize=maximize)
        defaults.update(state_bits=state_bits, rounding=rounding, seed=seed)
        super().__init__(params, defaults, backend)

    def _rule(self, group: ParamGroup) -> rules.Rule:
        return rules.ADAMW

    def _call(self, group: ParamGroup, lr: Number, factor: Number, skip: Tensor | None) -> Call:
        beta1, beta2 = map(float, group["betas"])
        keep = 1 - lr * group["weight_decay"]
        gain = math.sqrt(1 - beta2)
        unit = gain / (1 - beta1)
        limit = rules.quotient_limit(beta1, beta2) * unit
        own = keep, lr / unit, beta1 * unit, 1 / unit, beta2, group["eps"], limit, 0.0
        return Call([factor * gain, 0.0, *own], skip, (beta1, beta2))

    def _name_moments(
        self, values: list[Tensor], group: ParamGroup, step: int
    ) -> dict[str, Tensor]:
        quotient, rms = values
        eps = rules.eps_at(rms.new_tensor(group["eps"]), float(group["betas"][1]), step)
        return {"exp_avg": quotient * (rms + eps), "exp_avg_sq": torch.square(rms)}


class CompactLion(CompactOptimizer):
    """Lion (Chen and others, arXiv 2302.06675) in 1.03 bytes of state.

        w = w (1 - lr weight_decay) - lr sign(beta1 m + (1 - beta1) g)
        m = beta2 m + (1 - beta2) g

    `state_bits`, `rounding`, `seed` and `backend` are as in `CompactAdamW`.

    Example:
        >>> weight = torch.nn.Parameter(torch.ones(256))
        >>> optimizer = CompactLion([weight], lr=1e-4)
        >>> weight.sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-4,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        *,
        maximize: bool = False,
        state_bits: int = 8,
        rounding: str = "stochastic",
        seed: int = 0,
        backend: str = "auto",
    ) -> None:
        defaults: dict[str, Any] = {"lr": lr, "betas": betas}
        defaults.update(weight_decay=weight_decay, maximize=maximize)
        defaults.update(state_bits=state_bits, rounding=rounding, seed=seed)
        super().__init__(params, defaults, backend)

    def _rule(self, group: ParamGroup) -> rules.Rule:
        return rules.LION

    def _call(self, group: ParamGroup, lr: Number, factor: Number, skip: Tensor | None) -> Call:
        beta1, beta2 = group["betas"]
        keep = 1 - lr * group["weight_decay"]
        return Call([factor, 0.0, keep, lr, beta1, 1 - beta1, beta2, 1 - beta2], skip)

    def _name_moments(
        self, values: list[Tensor], group: ParamGroup, step: int
    ) -> dict[str, Tensor]:
        return {"exp_avg": values[0]}


class CompactSGD(CompactOptimizer):
    """`torch.optim.SGD` in 1.03 bytes of state, or none without momentum.

        g = g + weight_decay w
        m = momentum m + (1 - dampening) g
        w = w - lr m,  or with `nesterov`  w - lr (g + momentum m)

    The other arguments are as in `CompactAdamW`.

    Example:
        >>> weight = torch.nn.Parameter(torch.ones(256))
        >>> optimizer = CompactSGD([weight], lr=0.1, momentum=0.9)
        >>> weight.sum().backward()
        >>> optimizer.step()
    """

    def __init__(
        self,
        params: Params,
        lr: Number = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        state_bits: int = 8,
        rounding: str = "stochastic",
        seed: int = 0,
        backend: str = "auto",
    ) -> None:
        check_options({"differentiable": differentiable})
        defaults: dict[str, Any] = {"lr": lr, "momentum": momentum, "dampening": dampening}
        defaults.update(weight_decay=weight_decay, nesterov=nesterov, maximize=maximize)
        defaults.update(state_bits=state_bits, rounding=rounding, seed=seed)
        super().__init__(params, defaults, backend)

    def _rule(self, group: ParamGroup) -> rules.Rule:
        return rules.SGD_MOMENTUM if group["momentum"] else rules.SGD

    def _call(self, group: ParamGroup, lr: Number, factor: Number, skip: Tensor | None) -> Call:
        coefficients, momentum = [factor, group["weight_decay"], lr], group["momentum"]
        if momentum:
            blend = (1.0, momentum) if group["nesterov"] else (0.0, 1.0)
            coefficients += [momentum, 1 - group["dampening"], *blend]
        return Call(coefficients, skip)

    def _name_moments(
        self, values: list[Tensor], group: ParamGroup, step: int
    ) -> dict[str, Tensor]:
        return {"momentum_buffer": values[0]}
