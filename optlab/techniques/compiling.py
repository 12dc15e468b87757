"""torch.compile with any backend, and the proof that graphs were built and ran."""

import os
import statistics
import tempfile
from typing import Any

import torch
import torch._dynamo
from torch import Tensor
from torch._dynamo.utils import counters

from optlab.errors import UnavailableError
from optlab.measure.clock import seconds_of
from optlab.measure.devices import random_state
from optlab.spec.result import Evidence
from optlab.targets import load_target
from optlab.techniques.base import Context, Treatment
from optlab.train.rehearsal import first_batch, forward_pass, without_trace

_CAPTURING_MODES = ("reduce-overhead", "max-autotune")
_DROPOUT_DRAWS = 6


def _graphs() -> int:
    return counters["stats"]["unique_graphs"]


class Compiled(Treatment):
    def apply(self) -> None:
        run = self.run
        self.captures = run.device.type == "cuda" and (
            self.options["backend"] == "cudagraphs" or self.options.get("mode") in _CAPTURING_MODES
        )
        if self.options["cold"]:
            cache = tempfile.mkdtemp(prefix="compile-", dir=run.context.scratch)
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
            os.environ["TRITON_CACHE_DIR"] = os.path.join(cache, "triton")
        counters.clear()
        run.objective.compile(**self.arguments())
        with without_trace(run):
            batch = first_batch(run)
            self._eager_draws = self._draw_eagerly(batch)
            first_seconds = self._compile_seconds(batch)
            self.graphs, self.breaks = _graphs(), sum(counters["graph_break"].values())
            if self.graphs:
                torch._dynamo.reset()
                if self.options["cold"]:
                    run.recorder.figures["compile_cold_seconds"] = first_seconds
                run.recorder.figures["compile_warm_seconds"] = self._compile_seconds(batch)
        self._graphs_when_timed: int | None = None

    def arguments(self) -> dict[str, Any]:
        """The arguments of torch.compile."""
        chosen = {
            k: self.options[k] for k in ("fullgraph", "dynamic", "options") if k in self.options
        }
        if self.options.get("mode", "default") != "default":
            chosen["mode"] = self.options["mode"]
        backend = load_target(self.choice.target) if self.choice.target else self.options["backend"]
        return {"backend": backend, **chosen}

    def _draw_eagerly(self, batch: Any) -> list[float]:
        """Eager losses under different dropout masks, or none if the pass draws no random number."""
        run = self.run
        if not run.trains:
            return []
        with run.eagerly():
            before = random_state(run.device)
            draws = [forward_pass(run, batch).item()]
            if all(map(torch.equal, before, random_state(run.device))):
                return []
            return draws + [forward_pass(run, batch).item() for _ in range(_DROPOUT_DRAWS - 1)]

    def _compile_seconds(self, batch: Any) -> float:
        """What the first pass takes beyond the second."""

        def whole_pass() -> None:
            self.before_step(0)
            output = forward_pass(self.run, batch)
            self.first_output = output.detach().clone()
            if self.run.trains:
                output.backward()
                self.run.model.zero_grad(set_to_none=True)

        try:
            first = seconds_of(whole_pass, self.run.device)
        except torch._dynamo.exc.BackendCompilerFailed as error:
            if isinstance(error.inner_exception, ImportError):
                raise UnavailableError(
                    f"{self.choice.name} is registered, but needs a library that is not "
                    f"installed: {error.inner_exception}"
                ) from error
            raise
        output = self.first_output
        second = seconds_of(whole_pass, self.run.device)
        self.first_output = output
        return max(0.0, first - second)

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

    def evidence(self) -> list[Evidence]:
        self.run.recorder.figures |= {"graphs": self.graphs, "graph_breaks": self.breaks}
        if not self.graphs:
            off = [
                name for name in ("TORCHDYNAMO_DISABLE", "TORCH_COMPILE_DISABLE") if os.getenv(name)
            ]
            observed = f"none, as {off[0]} is set" if off else "none, so the model ran eagerly"
            return [self.saw("compiled graphs", observed, False)]
        late = _graphs() - (self._graphs_when_timed or _graphs())
        gave_up = any("recompile" in reason.lower() for reason in counters["unimplemented"])
        found = [
            self.saw("compiled graphs", f"{self.graphs}, with {self.breaks} graph breaks", True),
            self.saw(
                "no compiling in the timed steps",
                "dynamo reach its recompile limit and run eagerly"
                if gave_up
                else f"{late} new graphs"
                + " (try dynamic: true or more untimed_steps)" * (late > 0),
                not late and not gave_up,
            ),
            self.output_evidence(),
        ]
        return [*found, self._capture_evidence()] if self._claims_capture() else found

    def output_evidence(self) -> Evidence:
        eager: Tensor = self.run.eager_output
        half = (self.run.autocast_dtype or self.run.weight_dtype) != torch.float32
        # Fusing changes where rounding happens, and a quantizer turns that into whole steps.
        allowed = (0.05 if half else 0.01) * max(abs(float(eager)), 0.01)
        if self._eager_draws:  # compiled code draws other masks
            allowed += 10 * statistics.stdev(self._eager_draws)
        compiled = float(self.first_output)
        claim = f"a first loss within {allowed:.2g} of eager's {float(eager):.5g}"
        return self.saw(claim, f"{compiled:.5g}", abs(compiled - float(eager)) <= allowed)

    def _claims_capture(self) -> bool:
        labelled = (self.options["backend"], self.options.get("mode"))
        return self.captures or "cudagraphs" in labelled or "reduce-overhead" in labelled

    def _capture_evidence(self) -> Evidence:
        recorded = 0
        if self.captures:
            from torch._inductor.cudagraph_trees import get_manager

            manager = get_manager(self.run.device.index or 0, create_if_none_exists=False)
            recorded = len(list(manager.get_roots())) if manager else 0
        skips = counters["inductor"]["cudagraph_skips"]
        return self.saw("CUDA graphs", f"{recorded} recorded and {skips} skipped", recorded > 0)
