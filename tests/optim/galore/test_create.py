"""The catalog's GaLore entries, as `create` builds them."""

import pytest
import torch
from support.galore import PROJ_TYPES, small_model, train
from torch import nn

from optlab import catalog
from optlab.catalog.technique import TensorShape
from optlab.optim import create
from optlab.optim.galore import Int8Weight
from optlab.testing import state_bytes

NAMES = ["galore-adamw", "galore-adafactor", "galore-adamw-8bit", "q-galore"]


def ranks(model, optimizer):
    train(model, optimizer, range(1))
    return [projection.rank for projection in optimizer.projections()]


@pytest.mark.parametrize("name", NAMES)
def test_a_model_and_its_parameters_are_both_projected(name):
    model = small_model()
    assert ranks(model, create(name, model, rank=3)) == [3, 3]
    assert ranks(model, create(name, model.parameters(), rank=3)) == [3, 3, 3]
    assert ranks(model, create(name, model.named_parameters())) == [2, 3, 1]
    assert ranks(model, create(name, model, rank="auto", target_modules="4")) == [1]


def test_groups_written_for_galore_torch_keep_their_meaning():
    model = small_model()
    groups = [{"params": [model[0].weight], "rank": 5}, {"params": [model[2].weight]}]
    assert ranks(model, create("galore-adamw", groups)) == [5]


def test_int8_weights_need_the_model():
    model = small_model()
    with pytest.raises(ValueError, match=r"int8_weights.*galore_param_groups\(model"):
        create("q-galore", model.parameters(), int8_weights=True)
    with pytest.raises(ValueError, match="weight_group_size does nothing without int8_weights"):
        create("q-galore", model, weight_group_size=32)
    create("q-galore", model, int8_weights=True, weight_group_size=32)
    assert isinstance(model[0].weight, Int8Weight)
    assert model[0].weight.scale.numel() == 128 // 32


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("proj_type", PROJ_TYPES)
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("galore-adamw", {"rank": 3}),
        ("galore-adamw", {"rank": 100, "svd": "randomized"}),
        ("galore-adafactor", {}),
        ("galore-adafactor", {"beta1": 0.9}),
        ("galore-adamw-8bit", {"min_8bit_size": 100}),
        ("q-galore", {"rank": 3, "min_8bit_size": 100, "proj_group_size": 50}),
        ("q-galore", {"proj_bits": 2}),
        ("q-galore", {"proj_quant": False}),
        ("q-galore", {"proj_quant": False, "int8_weights": True}),
    ],
)
def test_measured_state_matches_the_catalog_s_closed_form(name, options, proj_type, dtype):
    linears = [nn.Linear(*shape) for shape in [(21, 45), (45, 21), (21, 21), (21, 7)]]
    model = nn.ModuleList([nn.Conv1d(3, 5, 2), *linears]).to(dtype)
    optimizer = create(name, model, proj_type=proj_type, **options)
    for param in model.parameters():
        param.grad = torch.randn(param.shape, dtype=dtype)
    optimizer.step()
    entry = catalog.find("optimizer", name)
    defaults = entry.with_defaults(options | {"proj_type": proj_type})
    predicted = sum(
        entry.state_bytes(TensorShape(tuple(param.shape), dtype.itemsize, defaults | group))
        for group in optimizer.param_groups
        for param in group["params"]
    )
    assert len(optimizer.projections()) == 3
    assert state_bytes(optimizer) == predicted
