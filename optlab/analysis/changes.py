"""What differs between two runs of a cell, apart from their results."""

from collections.abc import Iterable

from optlab.analysis.entry import Entry
from optlab.analysis.settings import settings_of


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


def changes(pairs: Iterable[tuple[Entry, Entry]]) -> list[dict[str, str | None]]:
    """Each distinct difference in environment or settings, as what, old and new."""
    found: dict[tuple[str, str | None, str | None], None] = {}
    for old, new in pairs:
        if old.samples and new.samples:
            before, after = (
                environment(each) | (settings_of(each.cell) if each.cell else {})
                for each in (old, new)
            )
            for key in before | after:
                if before.get(key) != after.get(key):
                    found[key, before.get(key), after.get(key)] = None
    return [{"what": what, "old": old, "new": new} for what, old, new in found]
