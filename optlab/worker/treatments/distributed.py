"""Data parallelism: what all its forms share, DDP and FSDP2."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.nn.parallel import DistributedDataParallel

from optlab.catalog.traits import Trait
from optlab.errors import InvalidError
from optlab.nn import find_blocks
from optlab.optim.dtensors import local
from optlab.schema.result import Evidence
from optlab.worker.meters.storage import total_bytes
from optlab.worker.train.dry_run import first_batch, preserving_state
from optlab.worker.train.footprint import checksums
from optlab.worker.train.updater import number
from optlab.worker.treatments.base import Context, Treatment


class Distributed(Treatment):
    """The ranks have joined their process group before the trial is built."""

    def apply(self) -> None:
        run, size = self.run, self.run.ranks.size
        run.recorder.figures["ranks"] = size
        threads = torch.get_num_threads()
        if run.device.type == "cpu" and threads % size:
            run.recorder.notes.append(
                f"Its {size} ranks used {size * max(1, threads // size)} threads in all, "
                f"where one process uses {threads}."
            )
        run.ranks.share_threads()

    def ready(self) -> None:
        self._graphs_before = counters["stats"]["unique_graphs"]
        # The ranks share a seed for equal weights. Reseed them, or dropout masks would be equal
        # too.
        if rank := self.run.ranks.rank:
            sequence = np.random.SeedSequence(self.run.context.trial.seed, spawn_key=(rank,))
            torch.manual_seed(int(sequence.generate_state(1)[0]))

    def evidence(self) -> list[Evidence]:
        size, wanted = self.run.ranks.size, self.options["ranks"]
        found = [self.saw(f"{wanted} ranks", str(size), size == wanted)]
        group = self.run.updater.optimizers()[0].param_groups[0]
        if "d" in group and "d0" in group:
            each = self.run.ranks.gather(number(group["d"]))
            observed = " and ".join(f"{d:.9g}" for d in each)
            found.append(self.saw("one d on all ranks", observed, len(set(each)) == 1))
        if self.run.has(Trait.COMPILED) and self.run.has(Trait.SHARDS_WEIGHTS):
            # The graphs from before the sharding no longer fit, and dynamo may give up on new ones.
            graphs = counters["stats"]["unique_graphs"] - self._graphs_before
            found.append(self.saw("graphs of the sharded model", str(graphs), graphs > 0))
        return found

    def agreement_evidence(self) -> Evidence:
        """The ranks see different batches, so only shared gradients keep their weights equal."""
        sums = self.run.ranks.gather(checksums(self.run))
        count = sum(len(set(tensor)) > 1 for tensor in zip(*sums, strict=True))
        observed = f"{count} of {len(sums[0])} tensors differ"
        return self.saw("the same weights on all ranks", observed, count == 0)

    def share_evidence(self, what: str, held: int, whole: int) -> Evidence:
        """Shards are padded and uneven, so this only checks for nearer to sharded than to whole."""
        ranks = self.run.ranks
        shares = ranks.gather(held / whole)
        observed = f"{min(shares):.0%} to {max(shares):.0%} on each"
        holds = ranks.size == 1 or 0 < sum(shares) < (ranks.size + 1) / 2
        return self.saw(f"{what} sharded over {ranks.size} ranks", observed, holds)


class DDP(Distributed):
    def apply(self) -> None:
        super().apply()
        options = {key: value for key, value in self.options.items() if key != "ranks"}
        self.wrapper = self.run.forward = DistributedDataParallel(self.run.objective, **options)
        self._rebuild_buckets()

    def _rebuild_buckets(self) -> None:
        """DDP rebuilds its buckets in the second pass, which must not count as activations."""
        run = self.run
        trainable = {name: p for name, p in run.model.named_parameters() if p.requires_grad}
        with preserving_state(run), run.eagerly():
            batch = first_batch(run, run.eager_samples)
            for _ in range(2):
                with run.entering("forward_context"):
                    loss = self.wrapper(batch)
                loss.backward()
                unused = [name for name, param in trainable.items() if param.grad is None]
                if unused and not self.options.get("find_unused_parameters"):
                    raise InvalidError(
                        f"{self.choice.label}: {unused[0]} gets no gradient, and DDP would wait "
                        "for it. Set find_unused_parameters: true."
                    )
                dense = [p.grad for p in trainable.values() if p.grad is not None]
                self._bucket_bytes = total_bytes(each for each in dense if not each.is_sparse)
                run.model.zero_grad(set_to_none=True)

    def buffer_bytes(self) -> int:
        return self._bucket_bytes

    def micro_batch_context(self, last: bool) -> Context:
        return None if last else self.wrapper.no_sync()

    def evidence(self) -> list[Evidence]:
        return [*super().evidence(), self.agreement_evidence()]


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
            run.waiting_weights = set()  # It moved each block to the device as it sharded it.
        except (ValueError, NotImplementedError) as error:
            raise InvalidError(f"{self.choice.label}: {error}") from error
        run.recorder.details["fsdp2"] = [
            n for n, each in run.model.named_modules() if each in units
        ]

    def evaluation_context(self) -> Context:
        return self._resharding()

    @contextmanager
    def _resharding(self) -> Iterator[None]:
        """Reshard after evaluation, or parameters gathered for a backward pass would go stale."""
        yield
        for module in self.run.objective.modules():
            if isinstance(module, FSDPModule):
                module.reshard()

    def evidence(self) -> list[Evidence]:
        updater = self.run.updater
        groups = [group for each in updater.optimizers() for group in each.param_groups]
        stepped = [param for group in groups for param in group["params"]]
        units = [*self.blocks, *self.adapters]
        count = sum(isinstance(module, FSDPModule) for module in units)
        return [
            *super().evidence(),
            self.share_evidence("weights", *_values(self.run.model.parameters())),
            self.share_evidence("the optimizer's tensors", *_values(stepped)),
            self.saw(
                "each block and adapter gathered by itself",
                f"{count} of {len(units)}",
                count == len(units),
            ),
        ]


def _values(params: Iterable[Tensor]) -> tuple[int, int]:
    """How many values this rank holds, and how many there are."""
    params = list(params)
    return sum(local(p).numel() for p in params), sum(p.numel() for p in params)


def _adapters(model: nn.Module) -> list[nn.Module]:
    """LoRA's layers, sharded separately since their dtype and requires_grad may differ."""
    return [
        module
        for name, module in model.named_modules()
        if ".lora_" in name and isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d)
    ]
