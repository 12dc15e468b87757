"""torch's hooks around loading, for the optimizers that place their state themselves."""

from functools import partial

import pytest
import torch

from optlab.optim import CompactAdamW, GaLoreAdamW

pytestmark = pytest.mark.parametrize("make", [CompactAdamW, partial(GaLoreAdamW, rank=2)])


def stepped(make):
    param = torch.nn.Parameter(torch.ones(4, 4))
    param.grad = torch.eye(4)
    optimizer = make([param])
    optimizer.step()
    return optimizer, param


def test_a_pre_hook_can_adapt_the_state_and_a_post_hook_sees_it(make):
    optimizer, param = stepped(make)
    seen = []

    def adapt(_optimizer, checkpoint):
        saved = checkpoint["optimizer"]
        return {**saved, "state": {0: {**saved["state"][0], "step": 7}}}

    optimizer.register_load_state_dict_pre_hook(adapt)
    optimizer.register_load_state_dict_post_hook(lambda o: seen.append(o.state[param]["step"]))
    optimizer.load_state_dict({"optimizer": optimizer.state_dict()})
    assert seen == [7]


def test_a_refused_state_leaves_the_next_load_alone(make):
    optimizer, param = stepped(make)
    saved = optimizer.state_dict()
    with pytest.raises(ValueError, match="saved by"):
        optimizer.load_state_dict(torch.optim.AdamW([param]).state_dict())
    optimizer.load_state_dict(saved)
    assert optimizer.state[param]["step"] == 1
