"""Checks that an optimizer follows a model that changes after it was built, or refuses by name."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from optlab.testing.capabilities import Capabilities
from optlab.testing.problem import STEPS, Factory, Problem, identical, require, state_tensors


def replaced_data(factory: Factory, capabilities: Capabilities) -> None:
    for in_place in False, True:
        problem = Problem(capabilities).build(factory)
        problem.train(STEPS)
        param = problem.params[0]
        if in_place:
            param.data.neg_()
        else:
            param.data = -param.data
        problem.targets[0].neg_()
        written = param.detach().float().clone()
        with problem.may_refuse():
            problem.train(1)
            require(
                (param - written).norm() < (param + written).norm(),
                f"the step undid {'a write to' if in_place else 'a new'} .data",
            )
            require(problem.moves(0), "a parameter did not train after its .data changed")


def cast_or_moved(factory: Factory, capabilities: Capabilities) -> None:
    for change in _casts(capabilities):
        problem = Problem(capabilities).build(factory)
        _apply(problem, change)
        with problem.may_refuse():
            problem.train(STEPS)
        if not problem.refused:
            expected = Problem(capabilities)
            _apply(expected, change)
            expected.build(factory).train(STEPS)
            require(problem.follows(expected), "it matters whether the model was cast first")


def freezing(factory: Factory, capabilities: Capabilities) -> None:
    problem = Problem(capabilities).build(factory)
    problem.train(3)
    before = problem.params[1].requires_grad_(False).clone()
    with problem.may_refuse():
        problem.train(3)
        require(torch.equal(problem.params[1], before), "a frozen parameter moved")
        problem.params[1].requires_grad_(True)
        require(problem.moves(1), "a parameter did not train once it was unfrozen again")

    problem = Problem(capabilities)
    problem.params[1].requires_grad_(False)
    problem.build(factory).train(3)
    problem.params[1].requires_grad_(True)
    with problem.may_refuse():
        require(problem.moves(1), "a parameter that was frozen at first never trains")


def replaced_parameters(factory: Factory, capabilities: Capabilities) -> None:
    problem = Problem(capabilities).build(factory)
    problem.train(3)
    problem.optimizer.zero_grad()
    old, before = problem.params[1], problem.params[1].detach().clone()
    problem.params[1] = new = nn.Parameter(before.clone())
    for group in problem.optimizer.param_groups:
        group["params"] = [new if param is old else param for param in group["params"]]
    with problem.may_refuse():
        require(problem.moves(1), "a parameter that took another's place in its group never trains")
        require(identical([old], [before]), "a parameter moved after it had left its group")


def stale_state(factory: Factory, capabilities: Capabilities) -> None:
    def grown(tensor: Tensor) -> Tensor:
        return torch.cat([tensor, tensor])

    for steps, change in (0, grown), (3, grown), *((3, each) for each in _casts(capabilities)):
        # A refusal must come before the first parameter is updated, in either order.
        for index in 0, -1:
            problem = Problem(capabilities).build(factory)
            problem.train(steps)
            _apply(problem, change, index)
            with problem.may_refuse():
                problem.train(3)
            require(problem.is_finite(), "a changed parameter made weights NaN or infinite")


def freed_storage(factory: Factory, capabilities: Capabilities) -> None:
    for what in "weights", "gradient", "state":
        problem = Problem(capabilities)
        param = problem.params[1]
        # A view that starts past its storage's first byte has an address even when it is freed.
        param.data = torch.stack([param.data, param.data])[1]
        problem.build(factory).train(3)
        for each in problem.params:
            each.grad = torch.ones((2, *each.shape), dtype=each.dtype, device=each.device)[1]
        state = [each for each in state_tensors(problem.optimizer).values() if each.ndim]
        assert param.grad is not None
        freed = {"weights": [param], "gradient": [param.grad], "state": state[-1:]}[what]
        problem.params.pop(1)  # Reading it would crash.
        for tensor in freed:
            with problem.may_refuse():
                tensor.untyped_storage().resize_(0)
                problem.optimizer.step()
            require(problem.refused, f"it took a step on freed {what}")


def _casts(capabilities: Capabilities) -> list[Callable[[Tensor], Tensor]]:
    dtype = torch.bfloat16 if capabilities.dtype == torch.float32 else torch.float32
    moves = [] if torch.device(capabilities.device).type == "cpu" else [Tensor.cpu]
    return [lambda tensor: tensor.to(dtype), *moves]


def _apply(problem: Problem, change: Callable[[Tensor], Tensor], only: int | None = None) -> None:
    """Change parameters as `Module.to` does, and their targets with them."""
    for index in range(len(problem.params)) if only is None else [only]:
        param = problem.params[index]
        param.grad = None
        param.data = change(param.data)
        problem.targets[index] = change(problem.targets[index]).float()
