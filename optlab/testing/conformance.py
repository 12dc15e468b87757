"""One conformance suite for any `torch.optim.Optimizer`.

    from optlab.testing import Capabilities, check_optimizer

    check_optimizer(torch.optim.AdamW, Capabilities(bytes_per_parameter=8))

A factory takes a list of parameter groups and returns the optimizer. Gradients come from a real
backward pass, through `optimizer.backward(loss)` where that exists, and `optimizer.train()` is
called once where that exists.
"""

import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from optlab.testing import changes, situations
from optlab.testing.capabilities import Capabilities
from optlab.testing.problem import (
    STEPS,
    ConformanceError,
    Factory,
    Problem,
    identical,
    require,
    state_bytes,
    state_tensors,
)


def _descent(factory: Factory, capabilities: Capabilities) -> None:
    problem = Problem(capabilities).build(factory)
    require(isinstance(problem.optimizer, torch.optim.Optimizer), "it is not a torch Optimizer")
    first = last = problem.loss().item()
    for step in range(1, capabilities.steps + 1):
        problem.train(1)
        last = problem.loss().item()
        if step >= min(STEPS, capabilities.steps) and last < 0.95 * first:
            return
    raise ConformanceError(
        f"the loss went from {first:.4g} to {last:.4g} in {capabilities.steps} steps"
    )


def _parameter_groups(factory: Factory, capabilities: Capabilities) -> None:
    problem = Problem(capabilities)
    moving, *frozen = problem.params
    before = [param.detach().clone() for param in frozen]
    still = {"params": list(frozen), "lr": 0.0, "weight_decay": 0.0, "tag": "still"}
    problem.build(factory, [{"params": [moving]}, still])
    tags = [group.get("tag") for group in problem.optimizer.param_groups]
    require("still" in tags, "a group's own key is gone from param_groups")
    problem.train(STEPS)
    require(problem.moves(0), "the group with the default lr did not train")
    require(identical(frozen, before), "the group with lr 0 moved")


def _add_param_group(factory: Factory, capabilities: Capabilities) -> None:
    problem = Problem(capabilities)
    problem.build(factory, [{"params": problem.params[1:]}]).train(3, without=[0])
    problem.optimizer.add_param_group({"params": [problem.params[0]]})
    require("lr" in problem.optimizer.param_groups[-1], "the added group got no default lr")
    require(problem.moves(0), "the added group did not train")


def _scheduler(factory: Factory, capabilities: Capabilities) -> None:
    weights = []
    for factor in (1.0, 1.0, 0.25):
        problem = Problem(capabilities).build(factory)
        scheduler = _schedule(problem, factor)
        problem.train(STEPS, scheduler=scheduler)
        weights.append(problem.weights())
    require(identical(weights[0], weights[1]), "two runs with one seed and schedule differ")
    require(not identical(weights[0], weights[2]), "lowering the lr changed nothing")


def _closure(factory: Factory, capabilities: Capabilities) -> None:
    plain = Problem(capabilities).build(factory)
    plain.train(STEPS)
    problem = Problem(capabilities).build(factory)
    for _ in range(STEPS):
        loss = problem.loss().item()
        returned = problem.optimizer.step(problem.backward)
        require(
            returned is not None and torch.as_tensor(returned).item() == loss,
            "step did not return the closure's loss",
        )
    require(identical(problem.weights(), plain.weights()), "a closure gives other weights")


def _missing_gradients(factory: Factory, capabilities: Capabilities) -> None:
    problem = Problem(capabilities).build(factory)
    for history in ("has never had a gradient", "had gradients before, but none now,"):
        before = problem.params[1].detach().clone()
        problem.train(3, without=[1])
        require(torch.equal(problem.params[1], before), f"a parameter that {history} moved")
        require(problem.moves(1), "a parameter did not train once its gradient came")


def _no_gradients(factory: Factory, capabilities: Capabilities) -> None:
    problem = Problem(capabilities).build(factory)
    before = problem.weights()
    problem.optimizer.step()
    require(identical(problem.weights(), before), "a step without gradients moved the weights")
    require(problem.moves(0), "it did not train after a step without gradients")


def _empty_tensors(factory: Factory, capabilities: Capabilities) -> None:
    shapes = [(0, 8), (12, 20), (0,) if capabilities.vectors else (8, 0)]
    problem = Problem(capabilities, shapes).build(factory)
    problem.train(2)
    require(problem.moves(1), "a parameter beside empty ones did not train")


def _non_contiguous(factory: Factory, capabilities: Capabilities) -> None:
    plain = Problem(capabilities)
    plain.build(factory).train(STEPS)
    for name, layout in (("transposed", _transposed), ("strided", _strided)):
        problem = Problem(capabilities)
        problem.params = [nn.Parameter(layout(param.detach())) for param in problem.params]
        problem.build(factory).train(STEPS)
        require(problem.follows(plain), f"a {name} parameter got another update")


def _bytes_per_parameter(factory: Factory, capabilities: Capabilities) -> None:
    problem = Problem(capabilities, [(256, 256)]).build(factory)
    problem.train(2)
    measured = state_bytes(problem.optimizer) / problem.params[0].numel()
    declared = capabilities.bytes_per_parameter
    require(
        declared is not None and abs(measured - declared) <= 0.1,
        f"the state takes {measured:.3f} bytes per parameter, not {declared}",
    )


def _resume(factory: Factory, capabilities: Capabilities) -> None:
    def start(seed: int) -> tuple[Problem, Any]:
        problem = Problem(capabilities).build(factory, seed=seed)
        return problem, _schedule(problem, 0.9) if capabilities.scheduler else None

    uninterrupted, scheduler = start(seed=0)
    saves = []
    for _ in range(STEPS):
        file = io.BytesIO()
        schedule = scheduler.state_dict() if scheduler else None
        torch.save((uninterrupted.params, uninterrupted.optimizer.state_dict(), schedule), file)
        saves.append((file.getvalue(), _dtypes(uninterrupted)))
        uninterrupted.train(1, scheduler=scheduler)

    for step, (data, dtypes) in enumerate(saves):
        # Another seed: a random stream that the optimizer needs belongs in its state.
        resumed, scheduler = start(seed=1)
        params, state, schedule = torch.load(io.BytesIO(data), weights_only=True)
        for param, saved in zip(resumed.params, params, strict=True):
            param.detach().copy_(saved.detach())
        resumed.optimizer.load_state_dict(state)
        if scheduler:
            scheduler.load_state_dict(schedule)
        loaded = _dtypes(resumed)
        for path, dtype in dtypes.items():
            require(
                loaded.get(path) == dtype,
                f"state {path} was {dtype}, and is {loaded.get(path, 'missing')} after loading",
            )
        resumed.train(STEPS - step, scheduler=scheduler)
        require(
            identical(resumed.weights(), uninterrupted.weights()),
            f"a run saved after {step} steps differs from the uninterrupted one",
        )


def _invalid_options(factory: Factory, capabilities: Capabilities) -> None:
    for name, value in capabilities.invalid_options.items():
        try:
            factory([{"params": Problem(capabilities).params}], **{name: value})
        except ValueError as error:
            require(name in str(error), f"the error for {name}={value!r} does not name it: {error}")
        else:
            raise ConformanceError(f"{name}={value!r} was accepted")


def _schedule(problem: Problem, decay: float) -> LambdaLR:
    return LambdaLR(problem.optimizer, lambda step: decay**step)


def _dtypes(problem: Problem) -> dict[str, torch.dtype]:
    return {path: tensor.dtype for path, tensor in state_tensors(problem.optimizer).items()}


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.t().contiguous().t()


def _strided(tensor: Tensor) -> Tensor:
    return torch.stack([tensor, torch.zeros_like(tensor)], dim=-1)[..., 0]


_CHECKS: dict[str, Callable[[Factory, Capabilities], None]] = {
    "descent": _descent,
    "parameter_groups": _parameter_groups,
    "add_param_group": _add_param_group,
    "scheduler": _scheduler,
    "closure": _closure,
    "missing_gradients": _missing_gradients,
    "no_gradients": _no_gradients,
    "empty_tensors": _empty_tensors,
    "non_contiguous": _non_contiguous,
    "bytes_per_parameter": _bytes_per_parameter,
    "resume": _resume,
    "invalid_options": _invalid_options,
    "distributed_checkpoint": situations.distributed_checkpoint,
    "compiled_step": situations.compiled_step,
    "grad_scaler": situations.grad_scaler,
    "zero_gradients": situations.zero_gradients,
    "huge_gradient": situations.huge_gradient,
    "rare_gradients": situations.rare_gradients,
    "replaced_data": changes.replaced_data,
    "cast_or_moved": changes.cast_or_moved,
    "freezing": changes.freezing,
    "replaced_parameters": changes.replaced_parameters,
    "stale_state": changes.stale_state,
    "freed_storage": changes.freed_storage,
}


def checks_for(capabilities: Capabilities | None = None) -> list[str]:
    """The names of the checks that apply, for `pytest.mark.parametrize` and `run_check`."""
    given = capabilities or Capabilities()
    # Zero bytes is a claim too.
    claims = {**vars(given), "bytes_per_parameter": given.bytes_per_parameter is not None}
    on_cpu = torch.device(given.device).type == "cpu"
    possible = {
        "distributed_checkpoint": given.resume and torch.distributed.is_available(),
        # torch unscales no fp16 gradients, and bf16 ones on the CPU only.
        "grad_scaler": given.dtype.itemsize > 2 or (given.dtype == torch.bfloat16 and on_cpu),
        "zero_gradients": given.no_gradients,
        "freezing": given.missing_gradients,
        "replaced_parameters": given.add_param_group,
    }
    return [name for name in _CHECKS if claims.get(name, True) and possible.get(name, True)]


def run_check(name: str, factory: Factory, capabilities: Capabilities | None = None) -> None:
    """Run one check, and raise ConformanceError if it fails. Global random state is kept."""
    capabilities = capabilities or Capabilities()
    if name not in (known := checks_for(capabilities)):
        raise ValueError(f"name must be one of {', '.join(known)}, not {name!r}")
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices), torch.enable_grad():
            _CHECKS[name](factory, capabilities)
    except ConformanceError as error:
        raise ConformanceError(f"{name}: {error}") from None
    except Exception as error:
        raise ConformanceError(f"{name}: raised {type(error).__name__}: {error}") from error


def check_optimizer(factory: Factory, capabilities: Capabilities | None = None) -> list[str]:
    """Run every check that applies and return their names.

    Raises:
        ConformanceError: With one line for each check that failed.
    """
    names = checks_for(capabilities)
    failures = []
    for name in names:
        try:
            run_check(name, factory, capabilities)
        except ConformanceError as error:
            failures.append(error)
    if failures:
        raise ConformanceError("\n".join(map(str, failures))) from failures[0].__cause__
    return names
