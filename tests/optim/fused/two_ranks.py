"""One of the two gloo ranks of test_distributed.py. Arguments: the rank, and a shared folder."""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.fused import SIX, assert_identical, build
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from optlab.optim.dtensors import gathered

INPUTS = torch.randn(8, 19, generator=torch.Generator().manual_seed(1))


def network(dtype=torch.float32):
    """Its rows split unevenly, and one rank has none of the last layer."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(19, 15), nn.Tanh(), nn.Linear(15, 1)).to(dtype)


def sharded(name, **options):
    model = fully_shard(network(), mesh=init_device_mesh("cpu", (2,)))
    return model, build(name, model.parameters(), **options)


def fit(model, optimizer, steps, inputs=None):
    inputs = INPUTS[dist.get_rank() :: 2] if inputs is None else inputs
    for _ in range(steps):
        outputs = model(inputs.to(next(model.parameters()).dtype))
        (outputs - inputs[:, :1]).square().mean().backward()
        optimizer.step(max_grad_norm=0.5)
        optimizer.zero_grad()


def whole(model):
    return torch.cat([param.full_tensor().flatten() for param in model.parameters()])


def assert_same_on_both_ranks(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    assert_identical(*values)


def check_ddp(name):
    model = nn.parallel.DistributedDataParallel(
        network(torch.bfloat16), gradient_as_bucket_view=True
    )
    torch.manual_seed(dist.get_rank())
    fit(model, build(name, model.parameters()), 4)
    assert_same_on_both_ranks(model.state_dict())
    assert not torch.equal(model.module[0].weight, network(torch.bfloat16)[0].weight)


def check_fsdp(name, folder, **options):
    model, optimizer = sharded(name, **options)
    single = network()
    alone = build(name, single.parameters(), **options)
    fit(model, optimizer, 6)
    fit(single, alone, 6, INPUTS)
    start, expected = (nn.utils.parameters_to_vector(m.parameters()) for m in (network(), single))
    # Shards have their own blocks and their own samples, so only full fp32 state can match closely.
    exact = name in ("prodigy", "dadapt", "schedule-free") and not options
    assert (whole(model) - expected).norm() < (1e-4 if exact else 0.3) * (expected - start).norm()
    assert_same_on_both_ranks(optimizer.grad_norm)
    if "d" in alone.param_groups[0]:
        d = optimizer.param_groups[0]["d"]
        assert_same_on_both_ranks(d)
        assert d > 1e-2
        assert not exact or d == pytest.approx(alone.param_groups[0]["d"], rel=1e-4)

    def on_disk(resumed, second):
        keys = "model_state_dict", "optim_state_dict"
        saved = dict(zip(keys, get_state_dict(model, optimizer), strict=True))
        dcp.save(saved, checkpoint_id=folder)
        loaded = dict(zip(keys, get_state_dict(resumed, second), strict=True))
        dcp.load(loaded, checkpoint_id=folder)
        set_state_dict(resumed, second, **loaded)

    def in_memory(resumed, second):
        full = StateDictOptions(full_state_dict=True)
        weights, state = get_state_dict(model, optimizer, options=full)
        set_state_dict(
            resumed, second, model_state_dict=weights, optim_state_dict=state, options=full
        )

    for transfer in (on_disk, in_memory):
        resumed, second = sharded(name, **options)
        transfer(resumed, second)
        fit(model, optimizer, 2)
        fit(resumed, second, 2)
        assert_identical(whole(resumed), whole(model))
    if not exact:
        with pytest.raises(ValueError, match="number of shards"):
            alone.load_state_dict(optimizer.state_dict())


def check_switching(name, theirs):
    """From torch's sharded state, or the same in whole tensors, and back."""
    model, optimizer = sharded(name)
    source = theirs(model.parameters())
    for step in range(3):
        model(INPUTS[step:]).square().mean().backward()
        source.step()
    saved = source.state_dict()
    full = {i: {k: gathered(v) for k, v in state.items()} for i, state in saved["state"].items()}
    for state in (saved["state"], full):
        optimizer.load_torch_state_dict(saved | {"state": state})
        back = optimizer.torch_state_dict()
        for index, expected in full.items():
            for key, value in expected.items():
                error = gathered(back["state"][index][key]) - value
                assert error.norm() < 0.05 * value.norm(), key
    source.load_state_dict(back)
    source.step()
    fit(model, optimizer, 1)


def check_flat_shards(name):
    """Each rank holds half of the weights as a plain tensor, and says so with fsdp_in_use."""
    ds = []
    for rows, in_use in ((slice(dist.get_rank(), None, 2), True), (slice(None), False)):
        param = nn.Parameter(INPUTS[rows].clone())
        optimizer = build(name, [param], fsdp_in_use=in_use)
        for _ in range(8):
            param.grad = param.detach().clone()
            optimizer.step()
        ds.append(optimizer.param_groups[0]["d"])
    assert ds[0] == pytest.approx(ds[1], rel=1e-5)
    assert ds[0] > 1e-2


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), 2, rank)
    for name in SIX:
        check_ddp(name)
        check_fsdp(name, f"{folder}/{name}")
    check_fsdp("adamw", f"{folder}/4bit", state_bits=4)
    check_fsdp("prodigy", f"{folder}/sliced", slice_p=2)
    check_switching("adamw", torch.optim.AdamW)
    check_switching("sgd", lambda params: torch.optim.SGD(params, momentum=0.9))
    check_flat_shards("prodigy")
    check_flat_shards("dadapt")
    dist.destroy_process_group()
    print("both ranks agree")
