"""Torch-TensorRT as a torch.compile backend, and the proof that it built engines."""

import dataclasses
import gc
import importlib
import os
from typing import Any

import torch
import torch._dynamo
from torch import nn

from optlab.catalog.nvidia import tensorrt_command
from optlab.errors import InvalidError, UnavailableError, suggest
from optlab.schema.result import Evidence
from optlab.worker.meters.devices import Device
from optlab.worker.treatments.agreement import Values
from optlab.worker.treatments.compiling import Compiled

_OTHER_OPTIONS = ("debug", "engine_cache_dir", "engine_cache_size")
"""The backend reads these too, although they are not among its settings."""


class TensorRT(Compiled):
    def apply(self) -> None:
        try:
            importlib.import_module("torch_tensorrt")  # which registers the backend
            self._backend = torch._dynamo.lookup_backend("tensorrt")
            settings = importlib.import_module("torch_tensorrt.dynamo").CompilationSettings
        except (ImportError, OSError, RuntimeError) as error:
            raise UnavailableError(
                f"{self.choice.label}: Torch-TensorRT does not load ({error}). "
                f"Run: {tensorrt_command(self.run.context.host)}"
            ) from error
        self._known = [field.name for field in dataclasses.fields(settings)]
        before = _bytes_outside_torch(self.run.device)
        super().apply()
        self.run.recorder.figures["engine_bytes"] = max(
            0, _bytes_outside_torch(self.run.device) - before
        )

    def arguments(self) -> dict[str, Any]:
        return super().arguments() | {"backend": self._compile, "options": self._settings()}

    def _settings(self) -> dict[str, Any]:
        given = self.options.get("options", {})
        for name in given:
            if name not in (known := [*self._known, *_OTHER_OPTIONS]):
                raise InvalidError(
                    f"{self.choice.label}: this release of Torch-TensorRT has no option '{name}', "
                    f"and would ignore it. {suggest(name, known)}"
                )
        ours: dict[str, Any] = {
            # By default a failed build runs eagerly, and fp32 matmuls may use TF32.
            "pass_through_build_failures": True,
            "disable_tf32": not getattr(self.run.treatments["precision"], "tf32", False),
        }
        if "use_explicit_typing" in self._known:  # later releases always follow the graph's dtypes
            ours["use_explicit_typing"] = True
        if self.cache:
            ours["timing_cache_path"] = os.path.join(self.cache, "timing_cache.bin")
        return ours | given

    def build(self, batch: Any) -> tuple[float, Values]:
        self.engines = self.left_in_torch = 0
        return super().build(batch)

    def _compile(self, graph: torch.fx.GraphModule, inputs: list[Any], **settings: Any) -> Any:
        compiled = self._backend(graph, inputs, **settings)
        parts = list(compiled.named_children()) if isinstance(compiled, nn.Module) else []
        # A dry run leaves plain graphs under the engines' names, so the class decides.
        engines = sum(type(part).__name__.endswith("TorchTensorRTModule") for _, part in parts)
        self.engines += engines
        self.left_in_torch += sum("_run_on_gpu" in name for name, _ in parts) if engines else 1
        return compiled

    def evidence(self) -> list[Evidence]:
        recorder = self.run.recorder
        recorder.figures["tensorrt_engines"] = self.engines
        observed = f"{self.engines}, beside {self.left_in_torch} parts left in PyTorch"
        if not self.engines:
            observed += " (a part needs options.min_block_size operators that TensorRT supports)"
        elif self.left_in_torch:
            recorder.notes.append(f"{self.left_in_torch} parts of the model stayed in PyTorch.")
        return [*super().evidence(), self.saw("TensorRT engines", observed, self.engines > 0)]


def _bytes_outside_torch(device: torch.device) -> int:
    """Device memory in use that torch's allocator does not hold. Engines allocate their own."""
    gc.collect()  # the cold build's engines
    return Device(device).bytes_outside_allocator() or 0
