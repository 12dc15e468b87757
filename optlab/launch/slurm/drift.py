"""What has changed since a trial was planned. Its job may start days later."""

from collections.abc import Iterator
from pathlib import Path

from optlab.catalog.host import Host
from optlab.errors import InputError
from optlab.sources.cache import remembered_digest
from optlab.spec.trial import Cell, Choice
from optlab.spec.user_code import find_user_code


def drift(cell: Cell, host: Host) -> str | None:
    """Why a result from this host, now, would not be that of the cell that its id names."""
    changes = [
        f"{name} went from {version} to {host.packages.get(name, 'absent')}"
        for name, version in cell.versions.items()
        if host.packages.get(name) != version
    ]
    for choice in (cell.workload, *cell.choices.values()):
        try:
            changes += [f"{name} changed" for name in _edited(choice)]
        except InputError as error:
            changes.append(str(error))
    if not changes:
        return None
    return f"while its job was queued, {'; '.join(changes)}. Run the suite again."


def _edited(choice: Choice) -> Iterator[str]:
    if choice.target:
        # A job starts in the folder that it was submitted from, so this rebuilds the search path.
        folders = [folder for folder in map(Path, choice.search_path) if folder != Path.cwd()]
        code = find_user_code(choice.target, folders[-1] if folders else Path.cwd())
        if code.digest != choice.digests["target"]:
            yield choice.target
    for name, planned in choice.digests.items():
        path = Path(str(choice.options.get(name)))
        if path.is_absolute() and path.is_file() and remembered_digest(path) != planned:
            yield str(path)
