"""Installing Torch-TensorRT and Transformer Engine so that they match the torch that is there."""

from collections.abc import Iterator

from optlab.catalog.host import Host, Need


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _keeping_torch(host: Host) -> str:
    """With torch's version in the command, pip reports a conflict and does not replace torch."""
    version = host.packages.get("torch", "").partition("+")[0]
    return f' "torch=={version}"' if version else ""


def tensorrt_command(host: Host) -> str:
    """Each release of Torch-TensorRT needs the torch with its own minor version."""
    minor = _minor(host.packages.get("torch", ""))
    wanted = f'"torch-tensorrt=={minor}.*"' if minor else "torch-tensorrt"
    return f"pip install {wanted}{_keeping_torch(host)}"


def te_command(host: Host) -> str:
    """Its binding is compiled against torch, and its core library is for one major CUDA."""
    major = (host.cuda or "").partition(".")[0]
    core = f",core_cu{major}" if major in ("12", "13") else ""
    wanted = f'"transformer_engine[pytorch{core}]"'
    return f"pip install --no-build-isolation {wanted}{_keeping_torch(host)}"


_COMMANDS = {"torch-tensorrt": tensorrt_command, "transformer-engine": te_command}


def installed(name: str) -> Need:
    def unmet_reason(host: Host) -> str | None:
        if name in host.packages:
            return None
        return f"needs {name}, which is not installed. Run: {_COMMANDS[name](host)}"

    return Need(unmet_reason, package=name)


def install_warnings(host: Host) -> Iterator[str]:
    torch, tensorrt = host.packages.get("torch", ""), host.packages.get("torch-tensorrt")
    if tensorrt is None:
        yield (
            "The tensorrt extra installs the newest Torch-TensorRT, which may replace your torch. "
            "Use the command above."
        )
    elif _minor(tensorrt) != _minor(torch):
        yield (
            f"Torch-TensorRT {tensorrt} does not match torch {torch}. Run: {tensorrt_command(host)}"
        )
    if "transformer-engine" not in host.packages:
        yield (
            "The te extra builds Transformer Engine in isolation, against a torch that may not be "
            "yours. Use the command above."
        )
