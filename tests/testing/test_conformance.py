"""The suite passes a sound optimizer, and each check fails one that is broken in its way."""

import subprocess
import sys
from dataclasses import replace
from functools import partial

import pytest
import torch

from optlab.testing import Capabilities, ConformanceError, check_optimizer, checks_for, run_check

CLAIMS = Capabilities.like_adamw(bytes_per_parameter=4, invalid_options={"lr": -1.0}, steps=20)
STRICT = replace(CLAIMS, rare_gradients=True, stale_state=True, freed_storage=True)


class Momentum(torch.optim.Optimizer):
    """SGD with momentum, and the fault that `fault` names."""

    def __init__(self, params, lr=0.05, fault=None):
        if lr < 0 and fault != "accepts-anything":
            raise ValueError("bad value" if fault == "vague-error" else f"lr is negative: {lr}")
        if fault == "drops-keys":
            params = [{k: v for k, v in group.items() if k != "tag"} for group in params]
        super().__init__(params, {"lr": lr})
        self.fault, self.first_lr, self.count = fault, lr, 0
        self.first_groups = len(self.param_groups)

    @torch.no_grad()
    def step(self, closure=None):
        with torch.set_grad_enabled(self.fault != "closure-without-grad"):
            loss = closure() if closure else None
        self.count += 1
        groups = self.param_groups[: self.first_groups if self.fault == "fixed-groups" else None]
        for group in groups:
            for param in group["params"]:
                self.update(param, self.first_lr if self.fault == "fixed-lr" else group["lr"])
        return None if self.fault == "returns-nothing" else loss

    def update(self, param, lr):
        state, grad = self.state[param], param.grad
        if self.fault == "always-decays":
            param.mul_(0.99)
        if grad is None:
            if self.fault != "coasts":
                return
            grad = torch.zeros_like(param)
        dtype = torch.float64 if self.fault == "wide-state" else param.dtype
        momentum = state.setdefault("momentum", torch.zeros_like(param, dtype=dtype))
        momentum.mul_(0.5).add_(grad)
        match self.fault:
            case "ascends":
                lr = -lr
            case "hidden-counter":
                lr /= self.count
            case "global-rng":
                lr *= torch.rand(()).item()
            case "object-in-state":
                state["helper"] = partial(print)
            case "divides-by-size":
                lr *= param.numel() / param.numel()
            case "updates-a-copy":
                param = param.contiguous()
        param.sub_(momentum, alpha=lr)


def test_a_sound_optimizer_passes_every_check():
    assert len(check_optimizer(Momentum, replace(CLAIMS, compiled_step=False))) == 20


def test_adamw_passes_every_check_that_like_adamw_claims():
    assert len(check_optimizer(torch.optim.AdamW, Capabilities.like_adamw())) == 19


class Careless(torch.optim.Optimizer):
    """SGD on copies of the weights, with the fault that `fault` names."""

    def __init__(self, params, fault):
        super().__init__(params, {"lr": 0.05})
        self.fault, self.count, self.mask = fault, 0, {}
        self._step_supports_amp_scaling = fault == "ignores-scale"
        params = [param for group in self.param_groups for param in group["params"]]
        self.copies = {p: p.detach().clone() for p in params if p.requires_grad}

    def state_dict(self):
        return super().state_dict() | {"count": self.count}

    def load_state_dict(self, state_dict):
        self.count = state_dict.get("count", 0)

    @torch.no_grad()
    def step(self, closure=None):
        self.count += 1
        if self.fault == "eager-only" and torch.compiler.is_compiling():
            return
        for param, copy in self.copies.items() if self.fault != "does-nothing" else ():
            if self.fault == "late-refusal" and param.shape != copy.shape:
                raise RuntimeError("Careless cannot go on")
            if self.fault == "first-dtype" and param.dtype != copy.dtype:
                continue
            if (grad := param.grad) is not None:
                self.state[param]["seen"] = True
                if self.fault == "first-mask":
                    grad = grad * self.mask.setdefault(param, grad != 0)
                if self.fault == "squares":
                    grad = grad.square() / (grad.square() + 1) * grad.sign()
                if self.fault == "neighbours":
                    grad = grad / (1e-9 + grad.abs().sum())
                param.copy_(copy.sub_(grad, alpha=0.05 / self.count))


CARELESS = [
    ("distributed_checkpoint", "extra-key", "resumed run differs"),
    ("compiled_step", "eager-only", "gives other weights"),
    ("grad_scaler", "ignores-scale", "scaled gradients give other weights"),
    ("zero_gradients", "first-mask", "0 weights move"),
    ("huge_gradient", "squares", "NaN or infinite"),
    ("rare_gradients", "neighbours", "beside busy weights"),
    ("replaced_data", "copies", "undid a new .data"),
    ("cast_or_moved", "first-dtype", "cast first"),
    ("freezing", "copies", "frozen at first never trains"),
    ("replaced_parameters", "copies", "never trains"),
    ("stale_state", "unnamed-error", "raised RuntimeError"),
    ("freed_storage", "does-nothing", "step on freed weights"),
]


@pytest.mark.parametrize(("check", "fault", "message"), CARELESS)
def test_check_catches_what_adamw_would_not_do(check, fault, message):
    with pytest.raises(ConformanceError, match=f"^{check}: .*{message}"):
        run_check(check, partial(Careless, fault=fault), STRICT)


def test_a_refusal_after_the_first_update_is_too_late():
    with pytest.raises(ConformanceError, match="weights changed before it refused"):
        run_check("stale_state", partial(Careless, fault="late-refusal"), STRICT)


FAULTS = [
    ("descent", "ascends", "the loss went from"),
    ("parameter_groups", "fixed-lr", "lr 0 moved"),
    ("parameter_groups", "drops-keys", "own key is gone"),
    ("add_param_group", "fixed-groups", "did not train"),
    ("scheduler", "fixed-lr", "changed nothing"),
    ("closure", "returns-nothing", "did not return"),
    ("closure", "closure-without-grad", "raised RuntimeError"),
    ("missing_gradients", "coasts", "had gradients before"),
    ("no_gradients", "always-decays", "moved the weights"),
    ("empty_tensors", "divides-by-size", "raised ZeroDivisionError"),
    ("non_contiguous", "updates-a-copy", "transposed parameter"),
    ("bytes_per_parameter", "wide-state", "8.000 bytes per parameter, not 4"),
    ("resume", "wide-state", "was torch.float64, and is torch.float32"),
    ("resume", "hidden-counter", "saved after 1 steps differs"),
    ("resume", "global-rng", "differs from the uninterrupted"),
    ("resume", "object-in-state", "raised UnpicklingError"),
    ("invalid_options", "accepts-anything", "was accepted"),
    ("invalid_options", "vague-error", "does not name it"),
]


@pytest.mark.parametrize(("check", "fault", "message"), FAULTS)
def test_check_catches_fault(check, fault, message):
    with pytest.raises(ConformanceError, match=f"^{check}: .*{message}"):
        run_check(check, partial(Momentum, fault=fault), CLAIMS)


def test_every_check_is_shown_to_fail():
    assert {check for check, _, _ in FAULTS + CARELESS} == set(checks_for(STRICT))


def test_all_failures_are_reported_together():
    with pytest.raises(ConformanceError) as caught:
        check_optimizer(partial(Momentum, fault="fixed-lr"), replace(CLAIMS, compiled_step=False))
    failed = [line.split(":")[0] for line in str(caught.value).splitlines()]
    assert failed == ["parameter_groups", "scheduler"]


def test_a_claim_that_is_off_leaves_its_check_out():
    claims = Capabilities(closure=False, compiled_step=False)
    ran = check_optimizer(partial(Momentum, fault="returns-nothing"), claims)
    assert "closure" not in ran
    assert "bytes_per_parameter" not in ran
    assert "bytes_per_parameter" in checks_for(Capabilities(bytes_per_parameter=0))
    with pytest.raises(ValueError, match="name must be one of"):
        run_check("closure", Momentum, Capabilities(closure=False))


def test_the_callers_random_state_is_kept():
    before = torch.get_rng_state()
    run_check("descent", partial(Momentum, fault="global-rng"))
    assert torch.equal(torch.get_rng_state(), before)


def test_importing_the_package_needs_neither_torch_nor_pytest():
    code = "import sys, optlab.testing; sys.exit(bool({'torch', 'pytest'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_situations_run_only_when_claimed():
    assert "huge_gradient" not in checks_for()
    assert len(checks_for()) == 10
    assert len(checks_for(Capabilities.like_adamw())) == 19
