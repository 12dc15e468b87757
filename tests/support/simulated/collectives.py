"""Collectives between simulated devices: gloo works on the CPU memory behind their tensors."""

import importlib
import os
import sys
import types
import warnings
from dataclasses import replace
from functools import cache, partial

import torch
import torch.distributed as dist
from support.simulated.kernels import mapped, operator_named
from support.simulated.memory import NAME, to_host
from torch._C._distributed_c10d import _create_work_from_future

from optlab.worker.process.ranks import join


@torch.compiler.disable
def _collective(op, *args):
    *results, work = done if isinstance(done := op(*mapped(to_host, args)), tuple) else [done]
    dist.Work.unbox(work).wait()
    future = torch.futures.Future()
    future.set_result(args[0])  # where every collective puts its output
    work = _create_work_from_future(future).boxed()
    return (args[0], work) if results else work


def join_ranks(rendezvous, rank, size):
    os.environ.update(RANK=str(rank), LOCAL_RANK="0")
    os.environ.update(WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    return replace(_joined(rendezvous, rank, size)[0], _total_threads=[])


@cache
def _joined(rendezvous, rank, size):
    """This process's Ranks, and a library that must be kept."""
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that it replaces torch's own kernels
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("c10d::") and torch._C._dispatch_has_kernel_for_dispatch_key(
                name, "PrivateUse1"
            ):
                library.impl(name, partial(_collective, operator_named(name)), "PrivateUse1")
    dist.Backend.default_device_backend_map[NAME] = "gloo"
    dist.Backend.backend_capability["gloo"].append(NAME)
    return join(dist.FileStore(rendezvous, size), rank, size, torch.device(NAME, 0)), library


def import_deepspeed():
    """It takes the device for an Ascend NPU, whose package it asks for at its import."""
    os.environ.update(DS_ACCELERATOR=NAME, ASCEND_HOME_PATH=os.devnull)
    package = sys.modules["torch_npu"] = types.ModuleType("torch_npu")
    package.__file__ = __file__
    try:
        importlib.import_module("deepspeed")
    finally:
        del sys.modules["torch_npu"]
