"""Saving and resuming through torch.distributed.checkpoint, in each of its forms."""

import copy
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support.wrapped import WRAPPERS, assert_same, mlp, mlp_loss, through_a_file, update
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.optim import SGD, AdamW

from optlab import optim
from optlab.optim import InBackward, MasterWeights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")

FORMS = {
    "plain": StateDictOptions(),
    "flattened": StateDictOptions(flatten_optimizer_state_dict=True),
    "full": StateDictOptions(full_state_dict=True),
}
NESTED = torch.bfloat16, lambda p, make: InBackward(p, lambda one: MasterWeights(one, make))
WRAPS = WRAPPERS | {"nested": NESTED}
INNER = {
    "adamw": AdamW,
    "stateless": partial(SGD, lr=0.01),
    "schedule-free": optim.FusedScheduleFreeAdamW,
}


def wrapped(name, inner, seed=0):
    dtype, wrap = WRAPS[name]
    model = mlp(dtype, seed)
    model[1].bias.data = model[1].bias.data.float()
    model[1].weight.data = model[1].weight.data.float()
    groups = [{"params": model[:2].named_parameters()}, {"params": model[2:].named_parameters()}]
    optimizer = wrap(groups, INNER[inner])
    optimizer.train()
    return model, optimizer


def train(model, optimizer, steps):
    getattr(optimizer, "train", lambda: None)()
    for step in steps:
        update(optimizer, mlp_loss(model, step))
    optimizer.zero_grad()


def resume(build, options, folder):
    """An unbroken run, and one that was loaded from its checkpoint after four steps."""
    unbroken, resumed = build(seed=0), build(seed=1)
    train(*unbroken, range(4))
    saved = dict(enumerate(get_state_dict(*unbroken, options=options)))
    if options.full_state_dict:
        loaded = through_a_file(saved)
    else:
        dcp.save(saved, checkpoint_id=folder)
        loaded = get_state_dict(*resumed, options=options)
        loaded = {"0": loaded[0], "1": loaded[1]}
        dcp.load(loaded, checkpoint_id=folder)
    weights, state = loaded.values()
    set_state_dict(*resumed, model_state_dict=weights, optim_state_dict=state, options=options)
    for run in unbroken, resumed:
        train(*run, range(4, 8))
    assert_same(resumed[0].parameters(), unbroken[0].parameters())
    return unbroken[1], resumed[1]


def cases():
    for name, inner, form in product(WRAPS, INNER, FORMS):
        # torch cannot load a full state without a tensor, such as that of plain SGD.
        if (inner, form) != ("stateless", "full") or name not in ("fp16-lean", "in-backward"):
            sampled = form == "flattened" or (inner == "adamw" and name in ("fp16-flat", "nested"))
            yield pytest.param(name, inner, form, marks=() if sampled else pytest.mark.slow)


@pytest.mark.parametrize(("name", "inner", "form"), list(cases()))
def test_a_wrapper_resumes_bit_for_bit(name, inner, form, tmp_path):
    unbroken, resumed = resume(partial(wrapped, name, inner), FORMS[form], tmp_path)
    if isinstance(unbroken, MasterWeights):
        assert_same(resumed.master_params(), unbroken.master_params())
    if getattr(unbroken, "scaler", None):
        assert resumed.scaler.state_dict() == unbroken.scaler.state_dict()
        assert resumed.scaler.attempts == 8


OURS = {
    "muon": optim.CompactMuon,
    "torch-muon": partial(optim.create, "muon"),
    "prodigy": lambda model: optim.FusedProdigy(model.parameters(), d0=1e-3),
    "schedule-free": lambda model: optim.FusedScheduleFreeAdamW(model.parameters()),
    "galore": lambda model: optim.GaLoreAdamW(model.parameters(), rank=2, update_proj_gap=3),
    "q-galore": lambda model: optim.QGaLoreAdamW8bit(model.parameters(), rank=2, update_proj_gap=3),
}


@pytest.mark.filterwarnings("ignore:.*recognised no output layer")
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", OURS)
def test_an_optimizer_resumes_bit_for_bit(name, form, tmp_path):
    def build(seed):
        model = mlp(seed=seed)
        return model, OURS[name](model)

    if (name, form) == ("q-galore", "flattened"):
        with pytest.raises(NotImplementedError, match="Flattening"):
            get_state_dict(*build(0), options=FORMS[form])
    else:
        resume(build, FORMS[form], tmp_path)


def test_each_parameters_own_counters_are_kept():
    def build():
        model = mlp()
        return model, InBackward(model.parameters(), optim.FusedScheduleFreeAdamW)

    (model, optimizer), (other, resumed) = build(), build()
    train(model, optimizer, [0])
    model[0].requires_grad_(False)
    train(model, optimizer, [1, 2])
    model[0].requires_grad_(True)
    weights, state = copy.deepcopy(get_state_dict(model, optimizer))
    set_state_dict(other, resumed, model_state_dict=weights, optim_state_dict=state)
    counts = [each.param_groups[0]["k"] for each in resumed.inner_optimizers()]
    assert counts == [1, 1, 3, 3, 3, 3]


@pytest.mark.parametrize("name", ["bf16-master", "fp16-flat"])
def test_a_parameter_frozen_since_keeps_the_checkpoints_weights(name):
    (model, optimizer), (other, resumed) = wrapped(name, "adamw"), wrapped(name, "adamw", seed=1)
    train(model, optimizer, range(2))
    other[0].bias.requires_grad_(False)
    weights, state = copy.deepcopy(get_state_dict(model, optimizer))
    set_state_dict(other, resumed, model_state_dict=weights, optim_state_dict=state)
    train(other, resumed, [2])
    assert torch.equal(other[0].bias, model[0].bias)


def test_another_wrappers_checkpoint_is_refused():
    weights, state = get_state_dict(*wrapped("fp16-master", "adamw"))
    with pytest.raises(ValueError, match="saved by MasterWeights, not by MemoryEfficientFP16"):
        set_state_dict(
            *wrapped("fp16-lean", "adamw"), model_state_dict=weights, optim_state_dict=state
        )
