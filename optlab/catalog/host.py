"""A description of a machine, and the requirements that techniques have of it."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Host:
    """The facts that decide what can run on a machine, and whether two timings are comparable."""

    device: str
    """The type of device that trials run on: cpu, cuda, mps, xpu, npu or mlu."""
    device_name: str = ""
    device_count: int = 1
    capability: tuple[int, int] | None = None
    memory_bytes: int | None = None
    cpu: str = ""
    cores: int = 1
    threads: int = 1
    native_dtypes: tuple[str, ...] = ()
    """The half-precision types, bfloat16 and float16, that the device does not emulate."""
    platform: str = ""
    python: str = ""
    cuda: str | None = None
    packages: dict[str, str] = field(default_factory=dict)
    """Versions by distribution name, in lower case with hyphens."""
    compiler: str | None = None
    """The C++ compiler that inductor would use."""

    @property
    def hardware(self) -> str:
        """Timings are comparable only between hosts for which this is equal."""
        if self.device == "cpu":
            return f"{self.cpu}, {self.threads} thread{'s' * (self.threads != 1)}"
        return self.device_name


@dataclass(frozen=True)
class Need:
    """A requirement on the host. `unmet_reason` returns what is missing and the remedy, or None."""

    unmet_reason: Callable[[Host], str | None]
    package: str | None = None


def package(name: str, install: str | None = None) -> Need:
    """Needs an installed distribution."""
    message = f"needs {name}, which is not installed. Run: {install or f'pip install {name}'}"
    return Need(lambda host: None if name in host.packages else message, package=name)


def cuda(capability: tuple[int, int] = (0, 0), otherwise: str = "") -> Need:
    """Needs a CUDA device. `otherwise` is a sentence on what would happen without one."""

    def unmet_reason(host: Host) -> str | None:
        if host.device != "cuda":
            found = f"needs a CUDA device, and this run is on {host.device}."
        elif (host.capability or (0, 0)) < capability:
            found = (
                f"needs compute capability {capability[0]}.{capability[1]}, "
                f"which {host.device_name} does not reach."
            )
        else:
            return None
        return " ".join(filter(None, [found, otherwise, "Run it on such a GPU, or drop it."]))

    return Need(unmet_reason)
