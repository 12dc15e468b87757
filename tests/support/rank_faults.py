"""What `run_ranked` can do to a trial's ranks, and workloads that watch theirs."""

import itertools
import os
import signal
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from support import toys

from optlab.worker.train import loop
from optlab.worker.treatments import deepspeed, distributed
from optlab.worker.treatments.distributed import DDP, Distributed
from optlab.worker.treatments.precision import Precision


def never_averaging():
    return mock.patch.object(DDP, "micro_batch_context", lambda self, last: self.wrapper.no_sync())


def never_sharding():
    return mock.patch.object(distributed, "fully_shard")


def sharding_the_root_alone():
    real = distributed.fully_shard

    def shard(module, **options):
        return None if "reshard_after_forward" in options else real(module, **options)

    return mock.patch.object(distributed, "fully_shard", shard)


def local_sums():
    return mock.patch("optlab.optim.fused.shards.sum_over_ranks", lambda sums, *_: sums)


def _engine_with(change):
    real = deepspeed.engine_config
    return mock.patch.object(
        deepspeed, "engine_config", lambda run, options, lr: real(run, options | change, lr)
    )


def at_stage_0():
    return _engine_with({"stage": 0})


def at_stage_2():
    return _engine_with({"stage": 2})


def never_offloading():
    return _engine_with({"offload": "none"})


def cpu_with_fp16():
    """DeepSpeed asks for instructions that torch can do without."""
    accelerator = "deepspeed.accelerator.cpu_accelerator.CPU_Accelerator"
    return mock.patch(f"{accelerator}.is_fp16_supported", return_value=True)


@contextmanager
def stopping_in_fp16():
    with cpu_with_fp16(), _before_step(12, lambda run: os.kill(os.getpid(), signal.SIGTERM)):
        yield


def other_weights_on_rank_1():
    return mock.patch.object(
        Precision, "weight_evidence", lambda self: self.saw("fp32", "fp16", dist.get_rank() == 0)
    )


def _before_step(number, act):
    real, calls = loop.take_step, itertools.count(1)

    def take_step(run, *args):
        if next(calls) == number and dist.get_rank() == 1:
            act(run)
        return real(run, *args)

    return mock.patch.object(loop, "take_step", take_step)


def straying_on_rank_1():
    return _before_step(3, lambda run: run.updater.params[0].data.add_(0.01))


def a_rank_short():
    """The cell asks for one more than `run_ranked` starts."""
    return nullcontext()


@contextmanager
def eager_once_sharded():
    real = Distributed.ready

    def ready(self):
        real(self)
        stack.enter_context(torch.compiler.set_stance("force_eager"))

    with ExitStack() as stack, mock.patch.object(Distributed, "ready", ready):
        yield


def stopping_rank_1():
    return _before_step(3, lambda run: os.kill(os.getpid(), signal.SIGTERM))


def earlier_muon_groups():
    """For a model of linear layers alone, with its head under Muon."""

    def groups(model, **_):
        weights, biases = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
        undecayed = {"params": biases, "weight_decay": 0.0, "use_muon": False}
        return [{"params": weights, "use_muon": True}, undecayed]

    return mock.patch("optlab.optim.muon.muon_groups", groups)


@contextmanager
def stopping_with_earlier_muon_groups():
    with earlier_muon_groups(), stopping_rank_1():
        yield


def overflow_in_a_shard_of_rank_1():
    def spoil(run):
        updater, real = run.updater, run.updater.backward

        def backward(*args):
            real(*args)
            updater.params[0].grad._local_tensor.view(-1)[0] = float("inf")
            del updater.backward

        updater.backward = backward

    return _before_step(3, spoil)


def drawing(folder):
    """Each rank leaves its first weights, its threads, and a random number of its last step."""

    def act(step, loss):
        seen = {"first": first, "draw": torch.rand(()), "threads": torch.get_num_threads()}
        torch.save(seen, Path(folder, f"rank-{dist.get_rank()}.pt"))
        return loss

    made = toys.on_training_calls(act)
    first = made.model[0].weight.detach().clone()
    return made


def with_unused_layer():
    made = toys.regression()
    made.model[0].spare = torch.nn.Linear(2, 2)
    return made


def dying(folder, how):
    """Rank 1 fails in a step. Every trial's processes leave their ids in the folder."""
    rank = dist.get_rank() if dist.is_initialized() else "single"
    Path(folder, f"{how}-{rank}-{os.getpid()}.pid").touch()

    def act(step, loss):
        if step == 5 and rank == 1 and how == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 5 and rank == 1 and how == "raises":
            raise KeyError("no such column")
        return loss

    return toys.on_training_calls(act)
