"""Which code a run came from, and detecting files and libraries that changed since planning."""

import subprocess
from collections.abc import Iterator
from pathlib import Path

from optlab import __version__
from optlab.catalog.host import Host
from optlab.config.user_code import find_user_code
from optlab.data.cache import cached_digest
from optlab.data.datasets import folder_digest
from optlab.data.hub import Snapshot
from optlab.data.inputs import source_digest
from optlab.errors import InputError
from optlab.schema.result import Provenance
from optlab.schema.trial import Cell, Choice


def provenance_of(folder: Path) -> Provenance:
    """Only tracked files count as dirty, so that new results do not."""
    commit = _git(folder, "rev-parse", "HEAD")
    changes = _git(folder, "status", "--porcelain", "--untracked-files=no") if commit else None
    dirty = None if changes is None else bool(changes)
    source = source_digest()
    return Provenance(optlab=__version__, git_commit=commit, git_dirty=dirty, source=source)


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()


def edits(cell: Cell) -> list[str]:
    """A phrase for each local file edited since planning. Hub models are pinned."""
    changes = []
    for choice in (cell.workload, *cell.choices.values()):
        try:
            changes += [f"{name} changed" for name in _edited(choice)]
        except InputError as error:
            changes.append(str(error))
    return changes


def _edited(choice: Choice) -> Iterator[str]:
    if choice.target:
        # A job starts in the folder that it was submitted from, so this rebuilds the search path.
        folders = [folder for folder in map(Path, choice.search_path) if folder != Path.cwd()]
        code = find_user_code(choice.target, folders[-1] if folders else Path.cwd())
        if code.digest != choice.digests["target"]:
            yield choice.target
    # Files named by user options are not part of the id. Each result records their hashes.
    for name in choice.technique.options:
        path = Path(str(choice.options.get(name)))
        if name in choice.digests and path.is_absolute():
            planned = choice.digests[name].rpartition(":")[2]  # data's begins with its format
            if _digest(choice, name, path) != planned:
                yield str(path)


def _digest(choice: Choice, name: str, path: Path) -> str:
    if not path.is_dir():
        return cached_digest(path)
    if name in ("data", "val_data"):
        return folder_digest(path)
    folder = Snapshot(str(path), path)
    return folder.model_digest(choice.options["pretrained"]) if name == "model" else folder.digest


def drift(cell: Cell, host: Host) -> str | None:
    """What changed in a cell's libraries or files while its Slurm job was queued, or None."""
    changes = [
        f"{name} went from {version} to {host.packages.get(name, 'absent')}"
        for name, version in cell.versions.items()
        if host.packages.get(name) != version
    ]
    changes += edits(cell)
    if not changes:
        return None
    return f"while its job was queued, {'; '.join(changes)}. Run the suite again."
