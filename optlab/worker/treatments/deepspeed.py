"""DeepSpeed's engine in place of our updaters, and the proof of its ZeRO stage."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from optlab.catalog.parallel import OFFLOADS, one_lr_key
from optlab.catalog.traits import Trait
from optlab.errors import InvalidError, UnavailableError
from optlab.optim.schedules import is_schedule_free
from optlab.schema.result import Evidence
from optlab.worker.meters.storage import plain_tensors, state_of, total_bytes
from optlab.worker.train.engine import EngineUpdater
from optlab.worker.train.footprint import count_parameters
from optlab.worker.train.run import Run
from optlab.worker.treatments.base import Context
from optlab.worker.treatments.deepspeed_config import engine_config
from optlab.worker.treatments.distributed import Distributed


class DeepSpeed(Distributed):
    updater: EngineUpdater

    def apply(self) -> None:
        super().apply()
        run = self.run
        self.stage, self.offloaded = self.options["stage"], OFFLOADS[self.options["offload"]]
        os.environ["DS_ACCELERATOR"] = run.device.type
        import deepspeed

        # A collective for inference on CPUs, which every start would otherwise compile for minutes.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        accelerator = deepspeed.get_accelerator()
        if run.weight_dtype not in accelerator.supported_dtypes():
            raise UnavailableError(
                f"DeepSpeed does not support {run.weight_dtype} on {run.context.host.device_name}. "
                "Use another precision, or a GPU."
            )
        if self.offloaded and run.device.type == "cpu":
            run.recorder.notes.append("On a CPU, offloading runs but frees no memory.")
        run.make_updater = self._make_updater

    def _make_updater(self, run: Run) -> EngineUpdater:
        optimizer = run.make_optimizer(run.make_groups())
        if is_schedule_free(optimizer):
            if self.stage or run.has(Trait.FP32_COPIES):
                raise InvalidError(
                    f"{self.choice.label} hands the optimizer copies, so its averaged weights "
                    "would never reach evaluation. Use ddp or fsdp2."
                )
            if "scheduler" in self.options:
                raise InvalidError("A schedule-free optimizer takes no scheduler. Drop either.")
        # The engine removes empty groups.
        lrs = [float(group.get("lr") or 0.0) for group in optimizer.param_groups if group["params"]]
        key = one_lr_key(self.options["scheduler"]) if "scheduler" in self.options else None
        if key and len(set(lrs)) > 1:
            run.recorder.notes.append(f"The scheduler's {key} gives every group the same lr.")
        config = run.recorder.details["deepspeed"] = engine_config(run, self.options, lrs)
        if run.waiting_weights:
            self._partition_from_host(config)
        self.updater = EngineUpdater(run, optimizer, config)
        run.forward = self.updater.engine
        return self.updater

    def _partition_from_host(self, config: dict[str, Any]) -> None:
        """One tensor at a time. The engine would first move the whole model to the device."""
        import deepspeed

        run, offload = self.run, config["zero_optimization"].get("offload_param", {})
        deepspeed.init_distributed()  # or the config would be checked against one rank
        deepspeed.zero.Init(
            module=run.objective,
            config_dict_or_path=copy.deepcopy(config),
            dtype=run.weight_dtype,
            remote_device=offload.get("device"),
            pin_memory=offload.get("pin_memory", False),
        )
        run.waiting_weights = set()

    def buffer_bytes(self) -> int:
        return self.updater.buffer_bytes()

    def timing_starts(self) -> None:
        self.updater.live.stop()

    def evaluation_context(self) -> Context:
        return self._releasing() if self.stage == 3 else None

    @contextmanager
    def _releasing(self) -> Iterator[None]:
        """Free the gathered parameters that stage 3 keeps for a backward pass that never comes."""
        yield
        self.updater.engine.empty_partition_cache()

    def curves(self) -> dict[str, Tensor | float]:
        norm = self.updater.engine.get_global_grad_norm() if self.stage else None
        return {} if norm is None else {"grad_norm": norm}

    def evidence(self) -> list[Evidence]:
        updater, figures = self.updater, self.run.recorder.figures
        stage = updater.engine.zero_optimization_stage()
        found = [
            *super().evidence(),
            self.saw(f"ZeRO stage {self.stage}", f"stage {stage}", stage == self.stage),
        ]
        masters, weights = updater.master_weights(), updater.held(self.run.model.parameters())
        figures["master_bytes"] = total_bytes(masters, without=weights)
        if self.stage:
            stepped = masters or updater.params
            whole = count_parameters(updater.params)
            found.append(self.share_evidence("the optimizer's tensors", _values(stepped), whole))
        if self.stage == 3:
            whole = count_parameters(self.run.model.parameters())
            found.append(self.share_evidence("weights", _values(weights), whole))
        else:
            found.append(self.agreement_evidence())
        moved = {
            "offload_optimizer": [*masters, *plain_tensors(state_of(updater.optimizer))],
            "offload_param": weights,
        }
        found += [self._offload_evidence(key, moved[key]) for key in self.offloaded]
        if self.offloaded and self.run.device.type != "cpu":
            tensors = [each for key in self.offloaded for each in moved[key] if each.is_cpu]
            figures["host_bytes"] = total_bytes(tensors)
        return found

    def _offload_evidence(self, key: str, tensors: list[Tensor]) -> Evidence:
        """On a CPU every tensor is in host memory, so the engine must also say that it offloads."""
        setting = getattr(self.updater.engine, f"zero_{key}")()
        active = setting is not None and setting.device == "cpu"
        on_host = total_bytes(each for each in tensors if each.is_cpu)
        observed = (
            f"{on_host:,} of {total_bytes(tensors):,} bytes there" if active else "no offloading"
        )
        return self.saw(f"{key} to host memory", observed, active and on_host > 0)


def _values(tensors: Sequence[Tensor]) -> int:
    return sum(each.numel() for each in tensors)
