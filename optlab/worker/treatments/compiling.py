"""torch.compile with any backend, and the proof that graphs were built and ran."""

import os
import tempfile
from functools import partial
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch._dynamo.utils import counters

from optlab.catalog.compilers import asks_for_cuda_graphs
from optlab.errors import InvalidError, UnavailableError
from optlab.schema.result import Evidence
from optlab.targets import load_target
from optlab.worker.meters.clock import seconds_of
from optlab.worker.process.outcome import is_out_of_memory
from optlab.worker.train.dry_run import (
    first_batch,
    on_what_fits,
    preserving_state,
    release_failed_pass,
)
from optlab.worker.train.placement import borrowing_device
from optlab.worker.treatments.agreement import Agreement, EagerPass, Values, take_values, whole_pass
from optlab.worker.treatments.base import Context, Treatment

_SWITCHES = ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE")


def _graphs() -> int:
    return counters["stats"]["unique_graphs"]


def _clear_memory_caches() -> None:
    """Clear the in-memory compile caches, leaving only the disk cache, as in a new process."""
    from torch._inductor.utils import clear_caches

    torch._dynamo.reset()
    clear_caches()


class Compiled(Treatment):
    cache: str | None = None
    """The empty folder that a cold compile starts from."""

    def apply(self) -> None:
        run = self.run
        self.captures = run.device.type == "cuda" and (
            asks_for_cuda_graphs(self.options) or self.options.get("mode") == "max-autotune"
        )
        if self.options["cold"]:
            self.cache = tempfile.mkdtemp(prefix="compile-", dir=run.context.scratch)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = self.cache
            os.environ["TRITON_CACHE_DIR"] = os.path.join(self.cache, "triton")
        counters.clear()
        arguments = self.arguments()
        try:
            run.objective.compile(**arguments)
        except RuntimeError as error:  # inductor checks the names of its options here
            if "options" not in self.options:
                raise
            cause = str(error).partition(", known options")[0]
            raise InvalidError(f"{self.choice.label}: {cause}") from error
        self.agreements: list[Agreement] = []
        self.graphs, self.breaks, self._checked = 0, 0, False
        try:
            with borrowing_device(run, run.model):
                self._check_and_time()
                self._checked = True
        except Exception as error:
            if not (run.waiting_weights and is_out_of_memory(error)):
                raise
        if not self._checked:
            release_failed_pass(run)
            torch._dynamo.reset()
            counters.clear()
            run.recorder.notes.append(
                "The model only fits once it is sharded or quantized, so its compiled pass was not "
                "compared with an eager one, and its compile times were not taken."
            )
        if self.captures:
            # A replay allocates nothing, so the steps that measure memory must record anew.
            torch._dynamo.reset()
        self._graphs_expected = _graphs() + self.graphs * self.captures
        self._graphs_when_timed: int | None = None
        self._late_before = 0

    def _check_and_time(self) -> None:
        run, eager = self.run, self._eager_pass()
        with preserving_state(run):
            batch = first_batch(run)
            seconds, values = self.build(batch)
            self._count_graphs()
            if eager and run.eager_samples < run.cell.train.batch_size:
                torch._dynamo.reset()  # or a second size would make the batch's dimension dynamic
                values = self.build(first_batch(run, run.eager_samples))[1]
            if eager:
                self.agreements = eager.compare(values)
            if self.graphs:
                if self.options["cold"]:
                    run.recorder.figures["compile_cold_seconds"] = seconds
                _clear_memory_caches()
                run.recorder.figures["compile_warm_seconds"] = self.build(batch)[0]

    def _eager_pass(self) -> EagerPass | None:
        run, eager = self.run, None
        try:
            eager = on_what_fits(run, partial(EagerPass, run))
        except Exception as error:
            if not is_out_of_memory(error):
                raise
        if eager is None:
            release_failed_pass(run)
            run.recorder.notes.append("No eager pass fits, so it was not compared with one.")
        elif run.eager_samples < run.cell.train.batch_size:
            run.recorder.notes.append(
                f"An eager pass does not fit, so the two were compared on {run.eager_samples} of "
                f"the batch's {run.cell.train.batch_size} samples."
            )
        return eager

    def _count_graphs(self) -> None:
        self.graphs, self.breaks = _graphs(), sum(counters["graph_break"].values())

    def arguments(self) -> dict[str, Any]:
        """The arguments of torch.compile."""
        chosen: dict[str, Any] = {
            k: self.options[k] for k in ("fullgraph", "dynamic", "options") if k in self.options
        }
        if self.options.get("mode", "default") != "default":
            chosen["mode"] = self.options["mode"]
        backend = load_target(self.choice.target) if self.choice.target else self.options["backend"]
        return {"backend": backend, **chosen}

    def build(self, batch: Any) -> tuple[float, Values]:
        """Compile by running. Returns the time beyond steady passes, and a pass's values."""
        outputs: list[Tensor] = []
        seconds = []
        for _ in range(3 if self.captures else 2):  # a CUDA graph is recorded in the second pass
            self.before_step(0)
            try:
                seconds.append(
                    seconds_of(lambda: outputs.append(whole_pass(self.run, batch)), self.run.device)
                )
            except torch._dynamo.exc.BackendCompilerFailed as error:
                if isinstance(error.inner_exception, ImportError):
                    raise UnavailableError(
                        f"{self.choice.name} is registered, but needs a library that is not "
                        f"installed: {error.inner_exception}"
                    ) from error
                raise
            except torch._dynamo.exc.Unsupported as error:
                if not self.options.get("fullgraph"):
                    raise
                raise InvalidError(
                    f"{self.choice.label}: fullgraph is set, and this model has a graph break "
                    f"({str(error).strip().splitlines()[0]}). Leave fullgraph out."
                ) from error
            values = take_values(self.run, outputs.pop())
        return max(0.0, sum(seconds) - len(seconds) * seconds[-1]), values

    def before_step(self, step: int) -> None:
        self._first_micro_batch = True
        if self.captures:
            torch.compiler.cudagraph_mark_step_begin()

    def micro_batch_context(self, last: bool) -> Context:
        if self.captures and not last and self._first_micro_batch:
            # A gradient that the graph's own memory holds would be overwritten by the next replay.
            for param in self.run.updater.params:
                param.grad = torch.zeros_like(param)
        elif self.captures and not self._first_micro_batch:
            torch.compiler.cudagraph_mark_step_begin()
        self._first_micro_batch = False
        return None

    def timing_starts(self) -> None:
        self._graphs_when_timed = _graphs()
        if not self._checked:
            self._count_graphs()
        elif self._graphs_when_timed > self._graphs_expected:
            self.run.recorder.notes.append(
                "It compiled again in the untimed steps, which its compile times leave out."
            )

    def _late_graphs(self) -> int:
        return self._late_before + _graphs() - (self._graphs_when_timed or _graphs())

    def state_dict(self) -> dict[str, Any]:
        return {"late": self._late_graphs()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._late_before = state["late"]

    def evidence(self) -> list[Evidence]:
        self.run.recorder.figures |= {"graphs": self.graphs, "graph_breaks": self.breaks}
        if not self.graphs:
            off = [name for name in _SWITCHES if os.getenv(name) == "1"]
            observed = f"none, as {off[0]} is set" if off else "none, so the model ran eagerly"
            return [self.saw("compiled graphs", observed, False)]
        found = [
            self.saw("compiled graphs", f"{self.graphs}, with {self.breaks} graph breaks", True),
            self._recompile_evidence(),
        ]
        for each in self.agreements:
            claim = f"a first {each.name} within {each.allowed:.1%} of eager's"
            observed = f"a difference of {100 * each.error:.3g}%"
            found.append(self.saw(claim, observed, each.error <= each.allowed))
        if self.captures or asks_for_cuda_graphs(self.options):
            found.append(self._capture_evidence())
        return found

    def _recompile_evidence(self) -> Evidence:
        claim = "no compiling in the timed steps"
        late = self._late_graphs()
        self.run.recorder.figures["timed_recompiles"] = late
        if any("recompile" in reason.lower() for reason in counters["unimplemented"]):
            return self.saw(claim, "eager execution, as dynamo hit its recompile limit", False)
        advice = " (try dynamic: true or more untimed_steps)" if late else ""
        return self.saw(claim, f"{late} new graphs{advice}", not late)

    def _capture_evidence(self) -> Evidence:
        recorded = 0
        if self.captures:
            from torch._inductor.cudagraph_trees import get_manager

            manager = get_manager(self.run.device.index or 0, create_if_none_exists=False)
            recorded = len(list(manager.get_roots())) if manager else 0
        skips = counters["inductor"]["cudagraph_skips"]
        return self.saw("CUDA graphs", f"{recorded} recorded and {skips} skipped", recorded > 0)
