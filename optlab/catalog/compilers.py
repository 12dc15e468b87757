"""The compile axis."""

from typing import Any

from optlab.catalog import nvidia
from optlab.catalog.host import Host, Need, cuda, package
from optlab.catalog.option import Option, Options
from optlab.catalog.recipe import Code, Recipe, compiled
from optlab.catalog.technique import Technique
from optlab.catalog.traits import Trait

COMPILE_OPTIONS = {
    "fullgraph": Option("bool", help="fail at a graph break"),
    "dynamic": Option("bool", help="compile for changing shapes from the start"),
    "options": Option("mapping", help="passed to the backend"),
    "cold": Option("bool", True, "start from an empty cache; if not, no cold time is reported"),
}
_CAPTURE = cuda(otherwise="Elsewhere it captures nothing.")


def _toolchain_unmet(host: Host) -> str | None:
    if host.device == "cpu" and host.compiler is None:
        return "needs a C++ compiler. Install g++ or clang++, or name one in CXX."
    if host.device == "cuda" and not any("triton" in name for name in host.packages):
        return "needs Triton on CUDA. Run: pip install triton"
    return None


def asks_for_cuda_graphs(options: Options) -> bool:
    """Whether the options request CUDA graph capture. They include the entry's fixed options."""
    return bool(
        options.get("backend") == "cudagraphs"
        or options.get("mode") == "reduce-overhead"
        or options.get("options", {}).get("triton.cudagraphs")
    )


def _tvm_unmet(host: Host) -> str | None:
    if any(
        name.startswith(("tvm", "apache-tvm", "tlcpack")) and "ffi" not in name
        for name in host.packages
    ):
        return None
    return "needs Apache TVM, which is not installed. Run: pip install apache-tvm"


def _tensorrt_fault(options: Options) -> str | None:
    for name in options.get("options", {}):
        if name in _TENSORRT_REFUSED:
            return f"options.{name} {_TENSORRT_REFUSED[name]}"
    return None


def _tensorrt_recipe(recipe: Recipe, options: dict[str, Any]) -> None:
    tf32 = "torch.backends.cudnn.allow_tf32"  # which the precision's lines have set
    ours = {"pass_through_build_failures": True, "disable_tf32": Code(f"not {tf32}")}
    recipe.setup.append("import torch_tensorrt  # registers the backend")
    compiled(recipe, options | {"options": ours | options.get("options", {})})


_TENSORRT_REFUSED = {
    **dict.fromkeys(
        ("enabled_precisions", "use_explicit_typing", "disable_tf32", "enable_autocast"),
        "would contradict the cell's precision. Choose one on the precision axis.",
    ),
    **dict.fromkeys(
        ("require_full_compilation", "offload_module_to_cpu", "strip_engine_weights"),
        "does nothing under torch.compile. Remove it.",
    ),
    "pass_through_build_failures": "is always on, or a failed build would run eagerly. Remove it.",
}
# Dynamo lists these backends whether or not their libraries are there.
_LIBRARIES = {
    "tvm": (Need(_tvm_unmet),),
    "openxla": (package("torch-xla"),),
    "openxla_eval": (package("torch-xla"),),
}


def backend(name: str, summary: str = "A backend registered with dynamo", **more: Any) -> Technique:
    """The entry for a dynamo backend."""
    fields: dict[str, Any] = {
        "target": "optlab.worker.treatments.compiling:Compiled",
        "options": COMPILE_OPTIONS,
        "fixed": {"backend": name},
        "traits": (Trait.COMPILED,),
        "needs": _LIBRARIES.get(name, ()),
    }
    return Technique(axis="compile", name=name, summary=summary, **(fields | more))


ENTRIES = (
    Technique(axis="compile", name="eager", summary="No compiler", aliases=("none", "off", "no")),
    backend(
        "aot-eager",
        "Graph capture with eager kernels: what tracing alone costs",
        fixed={"backend": "aot_eager"},
    ),
    backend(
        "inductor",
        "torch.compile's default backend",
        options={
            "mode": Option(
                "str",
                "default",
                choices=(
                    "default",
                    "reduce-overhead",
                    "max-autotune",
                    "max-autotune-no-cudagraphs",
                ),
            ),
            **COMPILE_OPTIONS,
        },
        needs=(Need(_toolchain_unmet),),
        when=lambda options: [_CAPTURE] if asks_for_cuda_graphs(options) else [],
        validate=lambda options: (
            "torch.compile takes a mode or options, not both"
            if options["mode"] != "default" and options.get("options")
            else None
        ),
        aliases=("auto",),
    ),
    backend("cudagraphs", "Eager kernels replayed as CUDA graphs", needs=(_CAPTURE,)),
    backend(
        "tensorrt",
        "TensorRT engines, through Torch-TensorRT; for measure: inference",
        target="optlab.worker.treatments.tensorrt:TensorRT",
        traits=(Trait.COMPILED, Trait.INFERENCE_ONLY),
        needs=(cuda(), nvidia.installed("torch-tensorrt")),
        validate=_tensorrt_fault,
        recipe=_tensorrt_recipe,
        aliases=("torch-tensorrt", "aot-torch-tensorrt-aten", "trt"),
    ),
)
