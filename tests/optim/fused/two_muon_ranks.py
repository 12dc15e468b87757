"""One of the two gloo ranks of test_distributed.py. Arguments: the rank, and a shared folder."""

import sys
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.fused import assert_identical, snapshot
from support.muon import TOKENS, Mixed, distance, fit, weights
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from optlab.optim import CompactMuon, create
from optlab.optim.fused.muon import polar

MATRICES = 12  # in Mixed


def from_both(value):
    values = [None, None]
    dist.all_gather_object(values, value)
    return values


def check_work_is_shared(model, optimizer):
    with mock.patch.object(polar, "orthogonalize", wraps=polar.orthogonalize) as spy:
        fit(model, optimizer, 1)
    counts = from_both(sum(len(call.args[0]) for call in spy.call_args_list))
    assert sum(counts) == MATRICES
    assert min(counts) > 0


def check_ddp(dtype, make, **options):
    """Both ranks see all samples, so their average is one process's gradient, bit for bit."""
    model, single = nn.parallel.DistributedDataParallel(Mixed().to(dtype)), Mixed().to(dtype)
    optimizer, alone = make(model, **options), CompactMuon(single, **options)
    fit(model, optimizer, 4)
    fit(single, alone, 4)
    assert_identical(snapshot(optimizer), snapshot(alone))
    if not options:
        check_work_is_shared(model, optimizer)


def check_fsdp(folder):
    def sharded():
        model = fully_shard(Mixed(), mesh=init_device_mesh("cpu", (2,)))
        return model, CompactMuon(model, lr=0.01)

    (model, optimizer), single, own = sharded(), Mixed(), TOKENS[dist.get_rank() :: 2]
    start, expected = weights(single), fit(single, CompactMuon(single, lr=0.01), 6)
    # Shards have their own blocks of codes, and their own rounding noise.
    assert distance(fit(model, optimizer, 6, own) - start, expected - start) < 0.15
    check_work_is_shared(model, optimizer)

    keys, (resumed, second) = ("model_state_dict", "optim_state_dict"), sharded()
    dcp.save(dict(zip(keys, get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder)
    loaded = dict(zip(keys, get_state_dict(resumed, second), strict=True))
    dcp.load(loaded, checkpoint_id=folder)
    set_state_dict(resumed, second, **loaded)
    assert_identical(fit(resumed, second, 2, own), fit(model, optimizer, 2, own))


def check_placements(mesh_shape, placements, **options):
    """Without momentum no code is read, and shards must give the result of one process."""
    mesh, generator = init_device_mesh("cpu", mesh_shape), torch.Generator().manual_seed(0)
    shapes = [(9, 7), (3, 1), (21, 6), (9, 7), (3, 5, 3)]
    plain = [nn.Parameter(torch.zeros(shape)) for shape in shapes]
    params = [nn.Parameter(distribute_tensor(p.detach().clone(), mesh, placements)) for p in plain]
    options |= {"momentum": 0, "nesterov": False, "ns_dtype": "float32"}
    optimizers = [CompactMuon([{"params": p, "split": (1, 2)}], **options) for p in (params, plain)]
    for _ in range(3):
        for param, whole in zip(params, plain, strict=True):
            whole.grad = torch.randn(whole.shape, generator=generator)
            param.grad = distribute_tensor(whole.grad, mesh, placements)
        for optimizer in optimizers:
            optimizer.step()
    for param, whole in zip(params, plain, strict=True):
        torch.testing.assert_close(param.full_tensor(), whole, rtol=1e-4, atol=1e-7)
        assert_identical(*from_both(optimizers[0].state[param]["row_avg_sq"]))


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), sys.argv[2]
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=120), 2, rank)
    check_ddp(torch.float32, CompactMuon)
    check_ddp(torch.bfloat16, lambda model: create("compact-muon", model))
    check_ddp(torch.float32, CompactMuon, workspace_bytes=1)
    check_fsdp(f"{folder}/checkpoint")
    check_placements((2,), [Shard(0)])
    check_placements((2,), [Shard(1)], workspace_bytes=1)
    check_placements((1, 2), [Replicate(), Shard(0)])
    check_placements((2, 1), [Shard(1), Shard(0)])
    check_placements((2,), [Replicate()])
    dist.destroy_process_group()
    print("both ranks agree")
