"""One optimizer for each parameter must project what a single one would, and say if nothing."""

import pytest
import torch
from torch import nn

from optlab.optim import (
    GaLoreAdamW,
    GaLoreAdamW8bit,
    InBackward,
    MasterWeights,
    MemoryEfficientFP16,
)

wrappers = pytest.mark.parametrize(
    "wrap",
    [
        InBackward,
        MemoryEfficientFP16,
        lambda params, make: InBackward(params, lambda groups: MasterWeights(groups, make)),
    ],
)


def matrices(count):
    return [nn.Parameter(torch.ones(8, 8)) for _ in range(count)]


@wrappers
def test_no_rank_anywhere_warns_once(wrap):
    with pytest.warns(UserWarning, match="projects nothing") as caught:
        wrap(nn.Linear(8, 8).parameters(), GaLoreAdamW)
    assert sum("projects nothing" in str(each.message) for each in caught) == 1


@wrappers
def test_a_rank_without_any_matrix_is_refused(wrap):
    with pytest.raises(ValueError, match="none of its parameters is a matrix"):
        wrap(nn.LayerNorm(8).parameters(), lambda groups: GaLoreAdamW(groups, rank=2))


@wrappers
@pytest.mark.filterwarnings("error:.*projects nothing")
@pytest.mark.parametrize(("keys", "ranks"), [({"rank": 3}, [8, 3, 8]), ({}, [2, 2, 2])])
def test_an_automatic_rank_yields_to_any_group_that_has_its_own(wrap, keys, ranks):
    params = matrices(3)
    groups = [{"params": [params[0]]}, {"params": [params[1]], **keys}]
    optimizer = wrap(groups, lambda groups: GaLoreAdamW(groups, rank="auto"))
    optimizer.add_param_group({"params": [params[2]]})
    sum(params).sum().backward()
    optimizer.step()
    assert [optimizer.state[param]["exp_avg"].shape[1] for param in params] == ranks


def test_8_bit_moments_of_another_shape_never_reach_a_kernel():
    (param,) = matrices(1)
    param.grad = torch.eye(8)
    optimizer = GaLoreAdamW8bit([param], rank=2, update_proj_gap=1)
    optimizer.step()
    optimizer.param_groups[0]["rank"] = 4
    with pytest.raises(ValueError, match="another rank"):
        optimizer.step()
