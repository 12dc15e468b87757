"""Checks that an optimizer does what AdamW does inside other code, or refuses by name."""

import tempfile
import warnings

import torch
from torch import Tensor, nn

from optlab.testing.capabilities import Capabilities
from optlab.testing.problem import STEPS, Factory, Problem, identical, require


def distributed_checkpoint(factory: Factory, capabilities: Capabilities) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    saved = Problem(capabilities).build(factory)
    saved.train(STEPS)
    saved.optimizer.zero_grad()
    loaded = Problem(capabilities).build(factory, seed=1)
    model = nn.ParameterList(loaded.params)
    with saved.may_refuse(), tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        weights, state = get_state_dict(nn.ParameterList(saved.params), saved.optimizer)
        dcp.save({"model": weights, "optim": state}, checkpoint_id=folder, no_dist=True)
        weights, state = get_state_dict(model, loaded.optimizer)
        dcp.load({"model": weights, "optim": state}, checkpoint_id=folder, no_dist=True)
        set_state_dict(model, loaded.optimizer, model_state_dict=weights, optim_state_dict=state)
    if not saved.refused:
        for problem in saved, loaded:
            problem.train(STEPS)
        require(identical(saved.weights(), loaded.weights()), "the resumed run differs")


def compiled_step(factory: Factory, capabilities: Capabilities) -> None:
    plain = Problem(capabilities).build(factory)
    plain.train(3)
    problem = Problem(capabilities).build(factory)
    torch.compiler.reset()  # Past its limit of recompilations, torch would not compile at all.
    step = torch.compile(lambda: problem.optimizer.step(), backend="aot_eager")
    with problem.may_refuse():
        for _ in range(3):
            problem.backward()
            step()
    require(problem.refused or problem.follows(plain), "a compiled step gives other weights")


def grad_scaler(factory: Factory, capabilities: Capabilities) -> None:
    plain = Problem(capabilities).build(factory)
    plain.train(STEPS)
    problem = Problem(capabilities).build(factory)
    scaler = torch.amp.GradScaler(torch.device(capabilities.device).type, init_scale=256.0)

    def step(factor: float) -> None:
        problem.backward(change=lambda loss: scaler.scale(loss * factor))
        scaler.step(problem.optimizer)
        scaler.update()

    with problem.may_refuse():
        for _ in range(STEPS):
            step(1.0)
        require(problem.follows(plain), "scaled gradients give other weights")
        before = problem.weights()
        step(torch.inf)
        require(identical(problem.weights(), before), "an overflow changed the weights")


def zero_gradients(factory: Factory, capabilities: Capabilities) -> None:
    def moved(problem: Problem) -> int:
        before = problem.params[0].detach().clone()
        problem.train(STEPS)
        return int((problem.params[0] != before).sum())

    expected = moved(Problem(capabilities).build(factory))
    problem = Problem(capabilities).build(factory)
    with problem.may_refuse():
        problem.backward(change=lambda loss: loss * 0)
        problem.optimizer.step()
    if not problem.refused:
        count = moved(problem)
        require(problem.is_finite(), "a gradient of zeros made weights NaN or infinite")
        require(
            count >= expected / 4, f"after a gradient of zeros {count} weights move, not {expected}"
        )


def huge_gradient(factory: Factory, capabilities: Capabilities) -> None:
    size = min(1e21, torch.finfo(capabilities.dtype).max / 2)
    problem = Problem(capabilities).build(factory)
    problem.train(3)
    with problem.may_refuse():
        firsts = sum(param.flatten()[0].float() for param in problem.params)
        problem.backward(change=lambda loss: loss + size * firsts)
        problem.optimizer.step()
        problem.train(3)
    require(problem.is_finite(), f"one gradient of {size:.0e} made weights NaN or infinite")
    require(problem.refused or problem.moves(0), f"one gradient of {size:.0e} ended the training")


def rare_gradients(factory: Factory, capabilities: Capabilities) -> None:
    def distance(busy: float) -> float:
        """How far one gradient carries every other weight, while the rest get one at each step."""
        problem = Problem(capabilities, [(16, 256)])
        weight = problem.params[0]
        nn.init.zeros_(weight)
        problem.build(factory)
        grad = torch.ones(weight.shape, device=weight.device)

        def linear(_loss: Tensor) -> Tensor:
            return (weight * grad).sum()

        for step in range(600):
            grad[:, ::2], grad[:, 1::2] = step == 0, busy * (-1) ** step
            problem.backward(change=linear)
            problem.optimizer.step()
        return weight[:, ::2].float().mean().item()

    alone, beside = distance(0.0), distance(1.0)
    require(
        abs(beside - alone) <= 0.2 * abs(alone),
        f"one gradient moves a weight by {alone:.3g}, but by {beside:.3g} beside busy weights",
    )
