"""What a passed check holds for: this code, on this machine, with these settings."""

import os
import platform
import re
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

import optlab
from optlab.catalog.host import Host
from optlab.data.cache import cached_digest
from optlab.schema.trial import digest

_SETTINGS = re.compile(r"(PY)?TORCH|TRITON|CUDA|CUBLAS|CUDNN|NVIDIA|NCCL|ATEN|(ONE)?DNN|MKL|OPTLAB")
_SEARCH_PATHS = ("CC", "CXX", "LD_LIBRARY_PATH", "LD_PRELOAD", "PYTHONPATH")


def code_digest(package: Path = Path(optlab.__file__).parent) -> str:
    """Of the whole package, compiled kernels included. A trial's own digest leaves parts out."""
    files = sorted(x for x in package.rglob("*") if x.suffix in (".py", ".c", ".h", ".so"))
    return digest([(path.relative_to(package).as_posix(), cached_digest(path)) for path in files])


def nvidia_driver() -> str | None:
    with suppress(OSError):
        if found := re.search(r"\d+\.\d+(\.\d+)?", Path("/proc/driver/nvidia/version").read_text()):
            return found[0]
    return None


def machine_digest(host: Host, device: str) -> str:
    names = [name for name in os.environ if _SETTINGS.match(name) or name in _SEARCH_PATHS]
    system = [platform.node(), platform.release(), nvidia_driver()]
    index = int(device.partition(":")[2] or 0) if host.device != "cpu" else 0
    return digest([asdict(host), index, system, {name: os.environ[name] for name in names}])
