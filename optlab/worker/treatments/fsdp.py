"""FSDP2: sharding by block, with trainable adapters apart from the frozen weights around them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from optlab.errors import InvalidError
from optlab.nn import find_blocks
from optlab.optim.dtensors import local
from optlab.schema.result import Evidence
from optlab.worker.treatments.base import Context
from optlab.worker.treatments.distributed import Distributed


class FSDP2(Distributed):
    def apply(self) -> None:
        super().apply()
        run = self.run
        for param in run.model.parameters():
            dist.broadcast(param.detach(), 0)  # FSDP2 trusts each rank's own copy
        mesh = init_device_mesh(run.device.type, (run.ranks.size,))
        self.blocks = list(run.workload.blocks or find_blocks(run.model))
        if not self.blocks:
            run.recorder.notes.append("The model has no repeated blocks, and is gathered whole.")
        self.adapters = _adapters(run.model)
        units = dict.fromkeys([*self.adapters, *self.blocks])
        reshard = self.options["reshard_after_forward"]
        try:
            for module in units:
                fully_shard(module, mesh=mesh, reshard_after_forward=reshard)
            fully_shard(run.objective, mesh=mesh)
        except (ValueError, NotImplementedError) as error:
            raise InvalidError(f"{self.choice.label}: {error}") from error
        run.recorder.details["fsdp2"] = [
            n for n, each in run.model.named_modules() if each in units
        ]

    def evaluation_context(self) -> Context:
        return self._resharding()

    @contextmanager
    def _resharding(self) -> Iterator[None]:
        """What stays gathered for a backward pass would stay so for good, and go stale."""
        yield
        for module in self.run.objective.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def evidence(self) -> list[Evidence]:
        updater = self.run.updater
        groups = [group for each in updater.optimizers() for group in each.param_groups]
        stepped = [param for group in groups for param in group["params"]]
        units = [*self.blocks, *self.adapters]
        apart = sum(isinstance(module, FSDPModule) for module in units)
        return [
            *super().evidence(),
            self.share_evidence("weights", *_values(self.run.model.parameters())),
            self.share_evidence("the optimizer's tensors", *_values(stepped)),
            self.saw(
                "each block and adapter gathered by itself",
                f"{apart} of {len(units)}",
                apart == len(units),
            ),
        ]


def _values(params: Iterable[Tensor]) -> tuple[int, int]:
    """How many values this rank holds, and how many there are."""
    params = list(params)
    return sum(local(p).numel() for p in params), sum(p.numel() for p in params)


def _adapters(model: nn.Module) -> list[nn.Module]:
    """LoRA's layers. Apart, they may have their own dtype, and frozen weights get no gradient."""
    return [
        module
        for name, module in model.named_modules()
        if ".lora_" in name and isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d)
    ]
