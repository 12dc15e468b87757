"""A results folder's run record as a suite, so that a run can be extended from the folder alone."""

import json
from pathlib import Path

from pydantic import ValidationError

from optlab.config.document import Document
from optlab.files import read_text
from optlab.schema.result import FORMAT, RunRecord, from_format_1


def read_recorded_suite(path: Path) -> tuple[Document, str, Path] | None:
    """The suite, its name and its folder. None unless `path` is a record in a folder's `runs/`."""
    if path.suffix != ".json" or path.resolve().parent.name != "runs":
        return None
    try:
        stored = json.loads(read_text(path))
    except (ValueError, RecursionError):
        return None  # The reader of suites says where it is damaged.
    if not isinstance(stored, dict) or "format" not in stored:
        return None
    document = Document(None, str(path))
    try:
        run = RunRecord.model_validate(from_format_1(stored) if stored["format"] == 1 else stored)
    except ValidationError as error:
        fault = error.errors()[0]
        raise document.error(fault["loc"], f"is damaged: {fault['msg']}") from None
    if run.format > FORMAT:
        raise document.error(("format",), f"is newer than {FORMAT}. Upgrade optlab.")
    document.value = run.suite
    return document, run.name, _restore_paths(run)


def _restore_paths(run: RunRecord) -> Path:
    """Spell the files in users' options as the suite did, since ids hold that spelling.

    Returns the folder that they, and the user's modules, were found from.
    """
    choices = (c for cell in run.cells for c in (cell.workload, *cell.choices.values()))
    own = {choice.id: choice for choice in choices if choice.target}.values()
    spellings = {
        path: spelling
        for choice in own
        for name, spelling in choice.digests.items()
        if isinstance(path := choice.options.get(name), str)
    }
    # A file's search path begins with its own folder, and a module's with the suite's.
    by_module = sorted(own, key=lambda choice: ".py:" in (choice.target or ""))
    folders = [Path(folder) for choice in by_module for folder in choice.search_path]

    def found_from(folder: Path) -> dict[str, str]:
        return {p: word for p, word in spellings.items() if (folder / word).resolve() == Path(p)}

    folder = max(folders, key=lambda folder: len(found_from(folder)), default=Path.cwd())
    found = found_from(folder)
    axes = run.suite.get("matrix") or run.suite.get("vary") or {}
    for values in (run.suite.get("workload", []), *axes.values()):
        for value in values:
            if isinstance(value, dict) and "target" in value:
                value |= {
                    k: found[v] for k, v in value.items() if isinstance(v, str) and v in found
                }
    return folder
