"""The wrappers on DTensors and under DDP, with gloo."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from support.wrapped import WRAPPERS, assert_same, mlp, mlp_loss, through_a_file, update
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.optim import AdamW

from optlab.optim import DynamicLossScaler, InBackward


def join(folder, rank, ranks):
    dist.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=ranks)


@pytest.fixture
def one_rank(tmp_path):
    join(tmp_path, 0, 1)
    yield
    dist.destroy_process_group()


def compare_sharded_with_whole(name):
    dtype, wrap = WRAPPERS[name]
    results = []
    for sharded in False, True:
        model, norms = mlp(dtype), []
        if sharded:
            fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        optimizer = wrap(model.parameters(), partial(AdamW, lr=0.01))
        for step in range(3):
            optimizer.zero_grad()
            getattr(optimizer, "backward", torch.Tensor.backward)(mlp_loss(model, step))
            if name != "in-backward":
                norms.append(optimizer.clip_grad_norm(0.1))
            optimizer.step()
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        results.append((norms, [p.full_tensor() if sharded else p for p in model.parameters()]))
    torch.testing.assert_close(*results)


SHARDABLE = [name for name in WRAPPERS if name != "fp16-flat"]


@pytest.mark.parametrize("name", SHARDABLE)
def test_dtensor_parameters_train_like_whole_ones(one_rank, name):
    compare_sharded_with_whole(name)


def resume_sharded(name, folder):
    dtype, wrap = WRAPPERS[name]
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    models = [fully_shard(mlp(dtype, seed), mesh=mesh) for seed in (0, 1)]
    first, second = runs = [(model, wrap(model.parameters(), AdamW)) for model in models]
    for step in range(3):
        update(first[1], mlp_loss(first[0], step))
    saved, loaded = (dict(zip("mo", get_state_dict(*run), strict=True)) for run in runs)
    dcp.save(saved, checkpoint_id=folder / name)
    dcp.load(loaded, checkpoint_id=folder / name)
    set_state_dict(*second, model_state_dict=loaded["m"], optim_state_dict=loaded["o"])
    for model, optimizer in runs:
        for step in range(3, 6):
            update(optimizer, mlp_loss(model, step))
    assert_same(*([param.to_local() for param in model.parameters()] for model in models))


def test_sharded_master_weights_resume_from_a_distributed_checkpoint(one_rank, tmp_path):
    resume_sharded("bf16-master", tmp_path)


def on_rank(rank, folder):
    join(folder, rank, 2)
    assert DynamicLossScaler().scale_window == 2**13
    for name in SHARDABLE:
        compare_sharded_with_whole(name)
        resume_sharded(name, folder)
    dist.destroy_process_group()


@pytest.mark.slow
def test_two_ranks_train_like_one(tmp_path):
    torch.multiprocessing.start_processes(on_rank, (tmp_path,), nprocs=2, start_method="fork")


def test_flatten_refuses_dtensors(one_rank):
    model = fully_shard(mlp().half(), mesh=init_device_mesh("cpu", (1,)))
    with pytest.raises(ValueError, match="flatten cannot join sharded"):
        WRAPPERS["fp16-flat"][1](model.parameters(), AdamW)


def test_in_backward_refuses_ddp(one_rank):
    model = torch.nn.parallel.DistributedDataParallel(mlp())
    optimizer = InBackward(model.parameters(), AdamW)
    with pytest.raises(RuntimeError, match="DistributedDataParallel"):
        update(optimizer, model(torch.ones(2, 8)).sum())
