"""DistributedDataParallel."""

from torch.nn.parallel import DistributedDataParallel

from optlab.errors import InvalidError
from optlab.schema.result import Evidence
from optlab.worker.meters.storage import total_bytes
from optlab.worker.train.dry_run import first_batch, preserving_state
from optlab.worker.treatments.base import Context
from optlab.worker.treatments.distributed import Distributed


class DDP(Distributed):
    def apply(self) -> None:
        super().apply()
        options = {key: value for key, value in self.options.items() if key != "ranks"}
        self.wrapper = self.run.forward = DistributedDataParallel(self.run.objective, **options)
        self._settle_buckets()

    def _settle_buckets(self) -> None:
        """DDP lays its buckets out again in the second pass, which would count as activations."""
        run = self.run
        trainable = {name: p for name, p in run.model.named_parameters() if p.requires_grad}
        with preserving_state(run), run.eagerly():
            batch = first_batch(run)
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
