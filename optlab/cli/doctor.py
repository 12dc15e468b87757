"""`optlab doctor`."""

import typer

from optlab.cli.arguments import DeviceOption


def doctor(device: DeviceOption = "auto") -> None:
    """Describe this machine, and say which techniques cannot run on it and why."""
    from optlab import catalog
    from optlab.analysis.units import as_bytes
    from optlab.catalog.nvidia import install_warnings
    from optlab.files import cache_folder
    from optlab.launch.workers import Workers

    with Workers(trials=False) as workers:
        host = workers.host(device)
    entries = [entry for kind in catalog.KINDS for entry in catalog.techniques(kind).values()]
    needs = {entry.name: entry.needs_with(entry.with_defaults({})) for entry in entries}
    libraries = {need.package for each in needs.values() for need in each if need.package}
    installed = sorted((libraries | {"torch", "triton"}) & host.packages.keys())
    emulated = [dtype for dtype in ("bfloat16", "float16") if dtype not in host.native_dtypes]
    facts = {
        "device": f"{host.device}: {host.device_count} x {host.device_name}",
        "capability": host.capability and ".".join(map(str, host.capability)),
        "memory": host.memory_bytes and as_bytes(host.memory_bytes),
        "threads": f"{host.threads} of {host.cores} cores",
        "emulated": emulated and f"{', '.join(emulated)} (they run, and their speed is not ranked)",
        "python": f"{host.python} on {host.platform}",
        "cuda": host.cuda,
        "libraries": ", ".join(f"{name} {host.packages[name]}" for name in installed),
        "c++": host.compiler or "none",
        "cache": cache_folder(),
    }
    for name, fact in facts.items():
        if fact:
            typer.echo(f"{name:<12}{fact}")
    unavailable = {
        name: " ".join(unmet)
        for name, each in needs.items()
        if (unmet := [reason for need in each if (reason := need.unmet_reason(host))])
    }
    typer.echo(
        f"\n{len(entries) - len(unavailable)} of {len(entries)} catalog entries can run here."
    )
    for name, reason in unavailable.items():
        typer.echo(f"  {name} {reason}")
    for warning in install_warnings(host):
        typer.echo(f"Warning: {warning}")
