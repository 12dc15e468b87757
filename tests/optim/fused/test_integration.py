"""The fused optimizers inside our wrappers, torch's loops and the Trainer of transformers."""

from functools import partial

import pytest
import torch
from support.fused import SIX, assert_identical, build
from torch import nn

from optlab.optim import InBackward, MasterWeights


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 24), nn.Tanh(), nn.Linear(24, 1)).to(dtype)


def loss_of(model):
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(1))
    outputs = model(inputs.to(model[0].weight.dtype)).float()
    return (outputs - inputs[:, :1]).square().mean()


def fit(model, optimizer, steps, scheduler=None):
    for _ in range(steps):
        getattr(optimizer, "backward", torch.Tensor.backward)(loss_of(model))
        optimizer.step()
        optimizer.zero_grad()
        if scheduler:
            scheduler.step()


@pytest.mark.parametrize("name", ["adamw", "lion", "sgd", "schedule-free"])
def test_in_backward_gives_the_bits_of_one_optimizer(name):
    plain, released = network(torch.bfloat16), network(torch.bfloat16)
    fit(plain, build(name, plain.parameters()), 4)
    fit(released, InBackward(released.parameters(), partial(build, name)), 4)
    assert_identical(released.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", ["prodigy", "dadapt"])
def test_in_backward_refuses_a_d_for_each_tensor(name):
    with pytest.raises(ValueError, match="needs every gradient"):
        InBackward(network().parameters(), partial(build, name))


@pytest.mark.parametrize("name", SIX)
def test_master_weights_train_and_resume(name):
    options = {"d0": 1e-4, "growth_rate": 1.3} if name == "dadapt" else {}

    def start():
        model = network(torch.bfloat16)
        return model, MasterWeights(model.parameters(), partial(build, name, **options))

    (model, optimizer), (resumed, second) = start(), start()
    first = loss_of(model)
    fit(model, optimizer, 20)
    assert loss_of(model) < first / 2
    resumed.load_state_dict(model.state_dict())
    second.load_state_dict(optimizer.state_dict())
    fit(model, optimizer, 2)
    fit(resumed, second, 2)
    assert_identical(resumed.state_dict(), model.state_dict())


def test_one_cycle_drives_lr_and_beta1_as_it_does_for_torch():
    ends = []
    for make in (partial(build, "adamw"), torch.optim.AdamW):
        model = network()
        optimizer = make(model.parameters())
        fit(model, optimizer, 30, torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 100))
        ends.append(loss_of(model).item())
    assert ends[0] == pytest.approx(ends[1], rel=0.1)
    assert ends[0] < loss_of(network()) / 4


def test_a_compiled_training_step_runs_the_kernels():
    plain, compiled = network(), network()
    fit(plain, build("adamw", plain.parameters()), 2)
    optimizer = build("adamw", compiled.parameters())
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    for _ in range(2):
        loss_of(compiled).backward()
        step()
        optimizer.zero_grad()
    assert_identical(compiled.state_dict(), plain.state_dict())


@pytest.mark.parametrize("name", ["adamw", "prodigy", "schedule-free"])
def test_the_trainer_of_transformers_trains_and_resumes(name, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("accelerate")

    class Regression(nn.Sequential):
        def forward(self, inputs, labels):
            return {"loss": (super().forward(inputs) - labels).square().mean()}

    inputs = torch.randn(8, 8, generator=torch.Generator().manual_seed(1))

    def run(checkpoint=None):
        model = Regression(*network())
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=8, save_steps=4, use_cpu=True, report_to=[], disable_tqdm=True
        )
        data = [{"inputs": row, "labels": row[:1]} for row in inputs]
        optimizers = build(name, model.parameters()), None
        trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=optimizers)
        trainer.train(checkpoint)
        return model

    unbroken = run()
    losses = [m(inputs, inputs[:, :1])["loss"] for m in (unbroken, Regression(*network()))]
    assert losses[0] < losses[1]
    assert_identical(run(str(tmp_path / "checkpoint-4")).state_dict(), unbroken.state_dict())
