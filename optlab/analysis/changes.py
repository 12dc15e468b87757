"""What differs between two runs of a cell, apart from their results."""

from collections.abc import Iterable
from typing import Any

from optlab.analysis.entry import Entry
from optlab.schema.settings import NOT_DECIDING


def environment(entry: Entry) -> dict[str, str]:
    """The hardware, versions and commit that a cell ran with."""
    facts = {"hardware": entry.hardware} if entry.hardware else {}
    sample = next((sample for sample in entry.samples if sample.host), None)
    versions = dict(entry.cell.versions) if entry.cell else {}
    if sample and sample.host:
        host = sample.host
        facts |= {"platform": host.platform, "python": host.python, "CUDA": host.cuda or ""}
        versions = host.packages | versions
    if sample and (origin := sample.provenance):
        versions.setdefault("optlab", origin.optlab)
        if origin.git_commit:
            facts["commit"] = origin.git_commit[:12] + " with changes" * bool(origin.git_dirty)
    return {key: value for key, value in (facts | dict(sorted(versions.items()))).items() if value}


def settings(entry: Entry) -> dict[str, str]:
    """A cell's settings under dotted names. Data and users' code appear as their hashes."""
    if entry.cell is None:
        return {}
    cell = entry.cell
    found = dict(
        _flat("train", cell.train.model_dump(exclude=set(NOT_DECIDING), exclude_none=True))
    )
    for choice in (cell.workload, cell.measure, *cell.choices.values()):
        hashes = {key: f"hash {digest[-8:]}" for key, digest in choice.digests.items()}
        found |= _flat(choice.axis, choice.options | hashes)
    return found


def _flat(name: str, value: Any) -> Iterable[tuple[str, str]]:
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _flat(f"{name}.{key}", inner)
    else:
        yield name, str(value)


def changes(pairs: Iterable[tuple[Entry, Entry]]) -> list[dict[str, str | None]]:
    """Each distinct difference in environment or settings, as what, old and new."""
    found: dict[tuple[str, str | None, str | None], None] = {}
    for old, new in pairs:
        if old.samples and new.samples:
            before, after = environment(old) | settings(old), environment(new) | settings(new)
            for key in before | after:
                if before.get(key) != after.get(key):
                    found[key, before.get(key), after.get(key)] = None
    return [{"what": what, "old": old, "new": new} for what, old, new in found]
