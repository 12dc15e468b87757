"""Prodigy and D-Adaptation: Adam with a step size d that is estimated from global sums."""

import logging
import math
from typing import Any

from torch import Tensor

from optlab.optim.fused import rules
from optlab.optim.fused.base import FusedOptimizer, Launch, Step
from optlab.optim.fused.batch import Call
from optlab.optim.fused.format import Field, float_field
from optlab.optim.fused.scalars import maximum, minimum, ratio, where
from optlab.optim.groups import ParamGroup, Params

logger = logging.getLogger(__name__)


class AdaptiveOptimizer(FusedOptimizer):
    """An optimizer whose groups share one d, and so one lr."""

    _positive = ("lr", "eps")

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        first, new = self.param_groups[0], self.param_groups[-1]
        new.update({key: first[key] for key in self._scalar_keys})
        if any(hasattr(param, "_fsdp_flattened") for param in new["params"]):
            first["fsdp_in_use"] = True

    def _step_size(self, step: Step) -> tuple[Any, Any]:
        """The shared lr, and d times lr with any bias correction."""
        first, lr = self.param_groups[0], 0.0
        rates = [step.scalars.of(group["lr"]) for group in self.param_groups]
        for rate in rates:
            lr = maximum(lr, rate)
        # Rates on the device cannot be compared without waiting for it.
        if not isinstance(lr, Tensor) and any(rate not in (lr, 0) for rate in rates):
            raise RuntimeError(
                f"{type(self).__name__} needs the same lr, or zero, in every group; got {rates}"
            )
        dlr = step.scalars.read(first, "d") * lr
        if first["use_bias_correction"]:
            (beta1, beta2), count = first["betas"], step.scalars.read(first, "k") + 1
            dlr = dlr * ((1 - beta2**count) ** 0.5 / (1 - beta1**count))
        return lr, dlr

    def _decays(self, group: ParamGroup) -> tuple[float, float]:
        """A group's weight decay, as its coupled and its decoupled part."""
        decay = group["weight_decay"]
        return (0.0, decay) if self.param_groups[0]["decouple"] else (decay, 0.0)


def _average(live: Any, beta: float, gain: Any) -> tuple[Any, Any]:
    """The coefficients of a moving average, which is frozen in a group whose lr is zero."""
    return where(live, beta, 1.0), where(live, gain, 0.0)


class FusedProdigy(AdaptiveOptimizer):
    """`prodigyopt.Prodigy` (Mishchenko and Defazio, arXiv 2306.06101) in two passes.

    The first pass gathers the sums that give the new d; the second, which needs that d in its
    denominator, is Adam's. State is 16 bytes per parameter, in fp32 whatever the weights' dtype.
    Leave `lr` at 1. `param_groups[0]["d"]` is the estimate: a float, or with Triton a tensor.

    The arguments are the original's; `rounding`, `seed` and `backend` are as in `CompactAdamW`.

    Example:
        >>> weight = torch.nn.Parameter(torch.ones(256))
        >>> optimizer = FusedProdigy([weight])
        >>> weight.sum().backward()
        >>> optimizer.step()
    """

    _scalar_keys = ("d", "d_max", "d_numerator", "d_denom", "d_hat", "k")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        beta3: float | None = None,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        decouple: bool = True,
        use_bias_correction: bool = False,
        safeguard_warmup: bool = False,
        d0: float = 1e-6,
        d_coef: float = 1.0,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        slice_p: int = 1,
        *,
        rounding: str = "stochastic",
        seed: int = 0,
        backend: str = "auto",
    ) -> None:
        defaults: dict[str, Any] = {"lr": lr, "betas": betas, "beta3": beta3, "eps": eps}
        defaults.update(weight_decay=weight_decay, decouple=decouple, slice_p=slice_p)
        defaults.update(use_bias_correction=use_bias_correction, safeguard_warmup=safeguard_warmup)
        defaults.update(d0=d0, d_coef=d_coef, growth_rate=growth_rate, fsdp_in_use=fsdp_in_use)
        defaults.update(d=d0, d_max=d0, d_numerator=0.0, d_denom=0.0, d_hat=d0, k=0)
        super().__init__(params, {**defaults, "rounding": rounding, "seed": seed}, backend)

    def _fields(self, group: ParamGroup) -> tuple[Field, ...]:
        every = group["slice_p"]
        sampled = float_field("s", every=every), float_field("p0", every=every, from_weights=True)
        return (*sampled, *map(float_field, self._adam_rule().slots))

    def _adam_rule(self) -> rules.Rule:
        return rules.PRODIGY_ADAM if self.param_groups[0]["betas"][0] > 0 else rules.PRODIGY_RMS

    def _update(self, step: Step) -> None:
        first, scalars = self.param_groups[0], step.scalars
        beta1, beta2 = first["betas"]
        beta3 = math.sqrt(beta2) if first["beta3"] is None else first["beta3"]
        lr, dlr = self._step_size(step)
        d = scalars.read(first, "d")

        launches: list[Launch] = []
        for work in step.work:
            group, live = work.group, scalars.of(work.group["lr"]) > 0
            gain = d / group["d0"] * (d if group["safeguard_warmup"] else dlr)
            coefficients = [step.factor, self._decays(group)[0], *_average(live, beta3, gain)]
            weights = where(live, d / group["d0"] * dlr, 0.0), where(live, 1.0, 0.0)
            launches.append((work, rules.PRODIGY_ESTIMATE, Call(coefficients, step.skip), weights))
        agreement, denominator = self._sum(step, launches)

        progress = (denominator != 0) & (lr > 0) & step.applied
        numerator = scalars.read(first, "d_numerator") * beta3 + agreement
        d_hat = ratio(first["d_coef"] * numerator, denominator)
        d_max = maximum(scalars.read(first, "d_max"), d_hat)
        grown = where(d == self.param_groups[-1]["d0"], maximum(d, d_hat), d)
        new_d = where(progress, minimum(d_max, grown * first["growth_rate"]), d)

        rate = where(progress, dlr, 0.0)
        for work in step.work:
            live, (coupled, decoupled) = scalars.of(work.group["lr"]) > 0, self._decays(work.group)
            coefficients = [
                *(step.factor, coupled, decoupled * rate, rate),
                *_average(live, beta2, d * d * (1 - beta2)),
                new_d * work.group["eps"],
                *_average(live, beta1, d * (1 - beta1) if beta1 > 0 else new_d),
            ]
            self._run(work, self._adam_rule(), Call(coefficients, step.skip))
        scalars.write(
            self.param_groups,
            progress,
            d=new_d,
            d_max=d_max,
            d_numerator=numerator,
            d_denom=denominator,
            d_hat=d_hat,
            k=scalars.read(first, "k") + 1,
        )


class FusedDAdaptAdam(AdaptiveOptimizer):
    """`dadaptation.DAdaptAdam` (Defazio and Mishchenko, arXiv 2301.07733) in one pass.

    A step uses the d of the step before, so the sums and the update share a pass. State is 12 bytes
    per parameter, in fp32 whatever the weights' dtype. Leave `lr` at 1, and set `decouple=True` for
    AdamW's weight decay. A group's `layer_scale` scales its steps.

    The arguments are the original's; `rounding`, `seed` and `backend` are as in `CompactAdamW`.

    Example:
        >>> weight = torch.nn.Parameter(torch.ones(256))
        >>> optimizer = FusedDAdaptAdam([weight], decouple=True)
        >>> weight.sum().backward()
        >>> optimizer.step()
    """

    _scalar_keys = ("d", "numerator_weighted", "k")

    def __init__(
        self,
        params: Params,
        lr: float | Tensor = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        log_every: int = 0,
        decouple: bool = False,
        use_bias_correction: bool = False,
        d0: float = 1e-6,
        growth_rate: float = math.inf,
        fsdp_in_use: bool = False,
        *,
        rounding: str = "stochastic",
        seed: int = 0,
        backend: str = "auto",
    ) -> None:
        defaults: dict[str, Any] = {"lr": lr, "betas": betas, "eps": eps, "log_every": log_every}
        defaults.update(weight_decay=weight_decay, decouple=decouple, layer_scale=1.0)
        defaults.update(use_bias_correction=use_bias_correction, growth_rate=growth_rate)
        defaults.update(fsdp_in_use=fsdp_in_use, d0=d0, d=d0, numerator_weighted=0.0, k=0)
        super().__init__(params, {**defaults, "rounding": rounding, "seed": seed}, backend)

    def _fields(self, group: ParamGroup) -> tuple[Field, ...]:
        return tuple(map(float_field, rules.DADAPT_ADAM.slots))

    def _update(self, step: Step) -> None:
        first, scalars = self.param_groups[0], step.scalars
        beta1, beta2 = first["betas"]
        beta3 = math.sqrt(beta2)
        lr, dlr = self._step_size(step)

        launches: list[Launch] = []
        for work in step.work:
            group, live = work.group, scalars.of(work.group["lr"]) > 0
            scale, (coupled, decoupled) = group["layer_scale"], self._decays(group)
            coefficients = [
                *(step.factor, coupled, decoupled * dlr, where(lr > 0, 1.0, 0.0)),
                *_average(live, beta2, 1 - beta2),
                group["eps"],
                *_average(live, beta1, scale * dlr * (1 - beta1)),
                *_average(live, beta3, dlr * (1 - beta3)),
            ]
            weight = where(live, scale, 0.0)
            call = Call(coefficients, step.skip)
            launches.append((work, rules.DADAPT_ADAM, call, (weight * dlr, weight)))
        agreement, total = self._sum(step, launches)

        d, k = scalars.read(first, "d"), scalars.read(first, "k")
        numerator = beta3 * scalars.read(first, "numerator_weighted") + (1 - beta3) * agreement
        d_hat = ratio(numerator, (1 - beta3) * total)
        new_d = maximum(d, minimum(d_hat, d * first["growth_rate"]))
        if first["log_every"] and int(k) % first["log_every"] == 0:
            logger.info("lr %g, d*lr %g, d_hat %g, d %g", lr, dlr, d_hat, new_d)
        progress = (total != 0) & step.applied
        scalars.write(self.param_groups, progress, d=new_d, numerator_weighted=numerator, k=k + 1)
