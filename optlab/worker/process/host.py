"""Describing this machine. This initialises the device, so it runs in a job's process."""

import os
import platform
import re
import shutil
import subprocess
import sys
from functools import cache
from importlib import metadata
from pathlib import Path

import psutil
import torch

from optlab import __version__
from optlab.catalog.host import Host

_NATIVE_FLAGS = {
    "bfloat16": {"avx512_bf16", "amx_bf16", "bf16"},
    "float16": {"avx512_fp16", "amx_fp16", "asimdhp"},
}


def describe_host(device: torch.device) -> Host:
    cpu, native = _processor()
    name, count, capability, memory = cpu, 1, None, psutil.virtual_memory().total
    if device.type != "cpu":
        module = torch.get_device_module(device)
        name, count, native = f"{device.type} on {cpu}", module.device_count(), tuple(_NATIVE_FLAGS)
        if hasattr(module, "get_device_properties"):
            properties = module.get_device_properties(device)
            name, memory = properties.name, properties.total_memory
    if device.type == "cuda":
        capability = torch.cuda.get_device_capability(device)
        if capability < (8, 0):
            native = ("float16",)
    compilers = [os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")]
    return Host(
        device=device.type,
        device_name=name,
        device_count=count,
        capability=capability,
        memory_bytes=memory,
        cpu=cpu,
        cores=os.cpu_count() or 1,
        threads=torch.get_num_threads(),
        native_dtypes=native,
        platform=f"{platform.system()} {platform.machine()}",
        python=platform.python_version(),
        cuda=torch.version.cuda,
        packages=installed_packages(),
        compiler=next(filter(shutil.which, compilers), None),
    )


@cache
def installed_packages() -> dict[str, str]:
    packages: dict[str, str] = {}
    for distribution in metadata.distributions():
        fields = distribution.metadata
        if fields and "Name" in fields:
            packages.setdefault(re.sub(r"[-_.]+", "-", fields["Name"]).lower(), fields["Version"])
    return packages | {"torch": str(torch.__version__), "torch-optlab": __version__}


@cache
def _processor() -> tuple[str, tuple[str, ...]]:
    """The processor's name, and the half-precision types that it has instructions for."""
    if sys.platform == "darwin":

        def ask(key: str) -> str:
            return subprocess.run(["sysctl", "-n", key], capture_output=True, text=True).stdout

        features = {"bfloat16": "FEAT_BF16", "float16": "FEAT_FP16"}
        native = [key for key, flag in features.items() if "1" in ask(f"hw.optional.arm.{flag}")]
        return ask("machdep.cpu.brand_string").strip(), tuple(native)
    fields: dict[str, str] = {}
    if (info := Path("/proc/cpuinfo")).exists():
        for line in info.read_text().split("\n\n")[0].splitlines():
            key, _, value = line.partition(":")
            fields[key.strip().lower()] = value.strip()
    flags = set((fields.get("flags") or fields.get("features", "")).split())
    name = fields.get("model name") or f"{platform.machine()} {fields.get('cpu part', '')}".strip()
    return name, tuple(dtype for dtype, wanted in _NATIVE_FLAGS.items() if flags & wanted)
