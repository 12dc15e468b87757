"""What every way of training on several ranks has in common."""

import numpy as np
import torch
from torch._dynamo.utils import counters

from optlab.catalog.traits import Trait
from optlab.schema.result import Evidence
from optlab.worker.train.footprint import checksums
from optlab.worker.train.updater import number
from optlab.worker.treatments.base import Treatment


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
        # The ranks were seeded alike to make the same weights, and would now drop the same units.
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
        apart = sum(len(set(tensor)) > 1 for tensor in zip(*sums, strict=True))
        observed = f"{apart} of {len(sums[0])} tensors differ"
        return self.saw("the same weights on all ranks", observed, apart == 0)

    def share_evidence(self, what: str, held: int, whole: int) -> Evidence:
        """Shards are padded and uneven, so the test is to be nearer to sharded than to whole."""
        ranks = self.run.ranks
        shares = ranks.gather(held / whole)
        observed = f"{min(shares):.0%} to {max(shares):.0%} on each"
        holds = ranks.size == 1 or 0 < sum(shares) < (ranks.size + 1) / 2
        return self.saw(f"{what} sharded over {ranks.size} ranks", observed, holds)
