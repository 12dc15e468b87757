"""What has changed since a trial was planned. Its job may start days later."""

from optlab.catalog.host import Host
from optlab.launch.edits import edits
from optlab.schema.trial import Cell


def drift(cell: Cell, host: Host) -> str | None:
    """Why a result from this host, now, would not be that of the cell that its id names."""
    changes = [
        f"{name} went from {version} to {host.packages.get(name, 'absent')}"
        for name, version in cell.versions.items()
        if host.packages.get(name) != version
    ]
    changes += edits(cell)
    if not changes:
        return None
    return f"while its job was queued, {'; '.join(changes)}. Run the suite again."
