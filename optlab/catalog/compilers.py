"""The compile axis."""

from collections.abc import Iterator
from typing import Any

from optlab.catalog.host import Host, Need, cuda
from optlab.catalog.option import Option, Options
from optlab.catalog.technique import Technique
from optlab.catalog.traits import Trait

COMPILE_OPTIONS = {
    "fullgraph": Option("bool", help="fail at a graph break"),
    "dynamic": Option("bool", help="compile for changing shapes from the start"),
    "options": Option("mapping", help="passed to the backend"),
    "cold": Option("bool", True, "start from an empty cache; if not, no cold time is reported"),
}
_CAPTURE = cuda(otherwise="Elsewhere it captures nothing.")


def _toolchain_lack(host: Host) -> str | None:
    if host.device == "cpu" and host.compiler is None:
        return "needs a C++ compiler. Install g++ or clang++, or name one in CXX."
    if host.device == "cuda" and not any("triton" in name for name in host.packages):
        return "needs Triton on CUDA. Run: pip install triton"
    return None


def _inductor_needs(options: Options) -> Iterator[Need]:
    if options["mode"] == "reduce-overhead":
        yield _CAPTURE


def backend(name: str, summary: str = "A backend registered with dynamo", **more: Any) -> Technique:
    """The entry for a dynamo backend."""
    fields: dict[str, Any] = {
        "target": "optlab.techniques.compiling:Compiled",
        "options": COMPILE_OPTIONS,
        "fixed": {"backend": name},
        "traits": (Trait.COMPILED,),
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
        needs=(Need(_toolchain_lack),),
        when=_inductor_needs,
        validate=lambda options: (
            "torch.compile takes a mode or options, not both"
            if options["mode"] != "default" and options.get("options")
            else None
        ),
        aliases=("auto",),
    ),
    backend("cudagraphs", "Eager kernels replayed as CUDA graphs", needs=(_CAPTURE,)),
)
