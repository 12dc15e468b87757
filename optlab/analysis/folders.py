"""Which cells a results folder shows, and the trials of each."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from optlab.analysis.entry import REFUSED, Entry
from optlab.analysis.sample import Sample, summarize
from optlab.catalog import AXES
from optlab.catalog.host import Host
from optlab.errors import InputError
from optlab.schema.result import RunRecord
from optlab.schema.trial import Cell
from optlab.store.folder import ResultFolder, Warn


def read_folder(path: Path, warn: Warn, whole_curves: bool) -> tuple[str, list[Entry]]:
    """A folder's name and cells. A later run's cell supersedes one with the same slot or id."""
    folder = ResultFolder(path)
    runs = folder.runs_by_path(warn)
    # A search's answer is about its own finalists, so it is shown alone.
    searched = any(run.search for run in list(runs.values())[:1])
    runs = dict(list(runs.items())[:1]) if searched else runs
    entries: dict[tuple[str, str], Entry] = {}  # by group and id: two tables may share a cell
    slots: set[tuple[str, ...]] = set()
    superseded: dict[str, Cell] = {}
    for run_path, run in runs.items():
        tunings = {id_: t for t in run.tunings for id_ in t.cells}
        for cell in run.cells:
            if cell.slot in slots:
                superseded.setdefault(cell.id, cell)
            elif (cell.group, cell.id) not in entries:
                entries[cell.group, cell.id] = added = _entry(cell, path, run)
                added.tuning, added.run_path = tunings.get(cell.id), run_path
        slots.update(cell.slot for cell in run.cells)
    asked = without_repeated_tables(list(entries.values()))
    by_id: dict[str, list[Entry]] = defaultdict(list)
    for entry in asked:
        by_id[entry.id].append(entry)

    orphans: dict[str, Entry] = {}
    hidden: dict[tuple[str, ...], dict[str, Cell]] = defaultdict(dict)
    hosts: dict[str, Host] = {}
    for result in folder.results(warn):
        cell, purpose = result.trial.cell, result.trial.purpose
        if result.trial.is_preliminary or (searched and cell.id not in by_id):
            continue
        if cell.id not in by_id and cell.id not in orphans:
            cell = superseded.get(cell.id, cell)
            if cell.slot in slots:
                if result.status not in REFUSED:
                    hidden[cell.slot][cell.id] = cell
                continue
            orphans[cell.id] = _entry(cell, path, None)
        sample = summarize(result, whole_curves, hosts)
        for entry in by_id.get(cell.id) or [orphans[cell.id]]:
            (entry.samples if purpose == "measure" else entry.controls).append(sample)

    for entry in asked:
        entry.missing_seeds = len(set(entry.run.seeds if entry.run else ()) - entry.seeds)
    found = [*asked, *_latest_of_each_slot(list(orphans.values()))]
    for entry in orphans.values():
        if entry.samples and entry.cell and entry not in found:
            hidden[entry.slot][entry.id] = entry.cell
    for entry in found:
        entry.replaces = list(hidden.get(entry.slot, {}).values())
    if not found:
        raise InputError(f"{path}: holds no results. {_hint(path)}")
    return next((run.name for run in runs.values()), path.resolve().name), found


def without_repeated_tables(entries: list[Entry]) -> list[Entry]:
    """Drop each group whose cells are all in one other group. Of equal groups, the first stays.

    A cell is in several groups when suites reach the same settings in different ways: by `train`
    and by an axis, or by different budgets.
    """
    ids: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        ids[entry.group].add(entry.id)
    for group in reversed(list(ids)):
        if any(ids[group] <= others for name, others in ids.items() if name != group):
            del ids[group]
    return [entry for entry in entries if entry.group in ids]


def _entry(cell: Cell, path: Path, run: RunRecord | None) -> Entry:
    axes: dict[str, str | None] = {axis: cell.choices[axis].name for axis in AXES}
    entry = Entry(
        label=cell.label,
        id=cell.id,
        group=cell.group,
        slot=cell.slot,
        source=str(path),
        names={"workload": cell.workload.label, **axes}
        | {"measure": cell.measure.name, "device": cell.device},
        cell=cell,
    )
    if run:
        entry.run, entry.min_effect = run, run.min_effect
    return entry


def _latest_of_each_slot(orphans: list[Entry]) -> list[Entry]:
    """The latest of the cells that have no run record, in the order in which they ran."""

    def times(entry: Entry) -> list[float]:
        return [s.finished_at.timestamp() for s in entry.samples if s.finished_at]

    ran = sorted((entry for entry in orphans if entry.samples), key=lambda e: max(times(e)))
    return sorted({entry.slot: entry for entry in ran}.values(), key=lambda e: min(times(e)))


def _hint(path: Path) -> str:
    inside = sorted(str(trials.parent) for trials in path.glob("*/trials"))
    if inside:
        return f"Name a folder inside it: {', '.join(inside[:5])}."
    return "Name the folder that `optlab run` wrote, by default results/<suite>."


def split_by_hardware(same: list[Entry]) -> Iterator[Entry]:
    """Pool one cell's trials from every source, with an entry for each kind of hardware."""
    samples = [sample for entry in same for sample in entry.samples]
    controls = list({id(sample): sample for entry in same for sample in entry.controls}.values())
    if any(sample.status != "unavailable" for sample in samples):
        # The cell has run since, or on another machine, so its `unavailable` results are obsolete.
        samples = [sample for sample in samples if sample.status != "unavailable"]
    kinds: list[str | None] = [s.hardware for s in samples if s.hardware]
    kinds = list(dict.fromkeys(kinds)) or [None]
    by_kind: dict[str | None, dict[int | None, Sample]] = defaultdict(dict)
    for sample in sorted(samples, key=lambda s: s.finished_at.timestamp() if s.finished_at else 0):
        by_kind[sample.hardware or kinds[0]][sample.seed] = sample
    for kind in kinds:
        own = sorted(by_kind[kind].values(), key=lambda sample: sample.seed or 0)
        yield replace(
            same[0],
            hardware=kind,
            samples=own,
            controls=[sample for sample in controls if sample.hardware == kind],
            missing_seeds=min(entry.missing_seeds for entry in same),
            row={},
        )
