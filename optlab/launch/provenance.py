"""The optlab version and git commit that a run came from."""

import subprocess
from pathlib import Path

from optlab import __version__
from optlab.schema.result import Provenance


def provenance_of(folder: Path) -> Provenance:
    """Only tracked files count as dirty, so that new results do not."""
    commit = _git(folder, "rev-parse", "HEAD")
    changes = _git(folder, "status", "--porcelain", "--untracked-files=no") if commit else None
    dirty = None if changes is None else bool(changes)
    return Provenance(optlab=__version__, git_commit=commit, git_dirty=dirty)


def _git(folder: Path, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
