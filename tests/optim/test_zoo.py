"""The optimizers of the zoo extra, against their libraries, and the traps that they had there."""

import copy
import io

import numpy as np
import pytest
import torch
from support.snippet_model import Model, loss, make
from torch import nn

from optlab.optim import MasterWeights, create, param_groups

library = pytest.importorskip("pytorch_optimizer")
prodigyplus = pytest.importorskip("prodigyplus")
pytest.importorskip("opt_einsum")

NAMES = ["soap", "kron", "normuon", "ademamix", "mars", "lion", "prodigy-schedulefree"]


def new_model(dtype=torch.float32):
    torch.manual_seed(0)
    return Model().to(dtype)


def train(model, optimizer, steps=4):
    batch = make().train[:]
    for _ in range(steps):
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return torch.cat([param.detach().flatten() for param in model.parameters()])


ORIGINALS = {
    "soap": lambda groups: library.SOAP(groups),
    "normuon": lambda groups: library.NorMuon(
        [{"weight_decay": 0.1} | group for group in groups],
        lr=2e-3,
        update_scale="match_rms",
        adamw_lr=2e-3,
        adamw_betas=(0.9, 0.999),
        adamw_eps=1e-8,
    ),
    "ademamix": lambda groups: library.AdEMAMix(
        groups, betas=(0.9, 0.999, 0.999), weight_decay=0.01, weight_decouple=True
    ),
    "mars": lambda groups: library.MARS(
        groups, weight_decay=0.01, weight_decay_1d=0, betas_1d=(0.95, 0.99)
    ),
    "lion": lambda groups: library.Lion(groups, lr=2e-4, weight_decay=0.1),
    "prodigy-schedulefree": lambda groups: prodigyplus.ProdigyPlusScheduleFree(
        groups, weight_decay=0.01, split_groups=False
    ),
}


@pytest.mark.parametrize("name", ORIGINALS)
def test_the_arithmetic_is_the_librarys(name):
    ours, theirs = new_model(), new_model()
    original = ORIGINALS[name](param_groups(name, theirs))
    assert train(ours, create(name, ours)).equal(train(theirs, original))


def test_kron_is_the_librarys_given_the_same_draws():
    ours, theirs = new_model(), new_model()
    original = library.Kron(param_groups("kron", theirs), lr=3e-3, weight_decay=0.1)

    def seed(optimizer, *_):
        key = [7, optimizer.param_groups[0].get("step", 0), 0]
        value = int(np.random.SeedSequence(key).generate_state(1)[0])
        torch.manual_seed(value)
        np.random.seed(value)

    original.register_step_pre_hook(seed)
    assert train(ours, create("kron", ours, seed=7)).equal(train(theirs, original))


@pytest.mark.parametrize("name", ["kron", "prodigy-schedulefree"])
def test_draws_follow_the_seed_and_leave_the_global_generators_alone(name):
    weights = []
    for global_seed, seed in ((1, 0), (2, 0), (1, 1)):
        model = new_model(torch.bfloat16)
        optimizer = create(name, model, seed=seed, **({} if name == "kron" else {"d0": 1e-3}))
        loss(model, make().train[:]).backward()
        torch.manual_seed(global_seed)
        np.random.seed(global_seed)
        before = torch.get_rng_state(), copy.deepcopy(np.random.get_state())
        optimizer.step()
        assert torch.get_rng_state().equal(before[0])
        assert np.random.get_state()[2] == before[1][2]
        assert (np.random.get_state()[1] == before[1][1]).all()
        weights.append(model.head.weight)
    assert weights[0].equal(weights[1])
    assert not weights[0].equal(weights[2])


@pytest.mark.parametrize("name", NAMES)
def test_a_step_leaves_the_gradients_alone(name):
    model = new_model()
    optimizer = create(name, model)
    train(model, optimizer, 2)
    gradients = [param.grad.clone() for param in model.parameters()]
    optimizer.step()
    assert all(map(torch.equal, gradients, (param.grad for param in model.parameters())))


@pytest.mark.parametrize("name", ["kron", "prodigy-schedulefree"])
def test_state_of_another_dtype_than_the_weights_resumes_exactly(name):
    model, resumed = new_model(torch.bfloat16), new_model(torch.bfloat16)
    optimizer, file = create(name, model, seed=3), io.BytesIO()
    train(model, optimizer, 3)
    torch.save(optimizer.state_dict(), file)
    resumed.load_state_dict(model.state_dict())
    other = create(name, resumed)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert train(model, optimizer, 2).equal(train(resumed, other, 2))


@pytest.mark.parametrize("name", ["soap", "ademamix"])
def test_16_bit_statistics_are_refused_and_master_weights_work(name):
    model = new_model(torch.bfloat16)
    with pytest.raises(ValueError, match="16 bits are too few"):
        train(model, create(name, model))
    before = model.head.weight.clone()
    train(model, MasterWeights(param_groups(name, model), lambda groups: create(name, groups)))
    assert not model.head.weight.equal(before)


@pytest.mark.parametrize(("name", "dense"), [("soap", [64]), ("kron", [64])])
def test_a_vocabulary_gets_no_dense_factor(name, dense):
    model = new_model()
    model.embedding = nn.Embedding(200, 64)
    optimizer = create(name, model)
    train(model, optimizer, 1)
    factors = optimizer.state[model.embedding.weight]["Q"]
    assert [len(q) for q in factors if torch.is_tensor(q) and q.ndim == 2] == dense


@pytest.mark.parametrize("frequency", [1, 3, 49])
def test_kron_fits_its_factors_once_in_each_period(frequency):
    param = nn.Parameter(torch.ones(2, 2))
    optimizer, fitted = create("kron", [param], precondition_frequency=frequency), []
    last = torch.eye(2)
    for step in range(frequency + 2):
        param.grad = torch.ones(2, 2)
        optimizer.step()
        factor = optimizer.state[param]["Q"][0].clone()
        fitted += [step] * (not factor.equal(last))
        last = factor
    assert fitted == list(range(0, frequency + 2, frequency))


def test_normuon_refuses_stacked_experts():
    model = new_model()
    model.experts = nn.ParameterList([torch.ones(2, 8, 8)])
    with pytest.raises(ValueError, match="Use compact-muon"):
        create("normuon", model)
