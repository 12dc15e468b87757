"""Everything that a report shows, read from result folders and benchmark files."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from optlab.analysis import caveats
from optlab.analysis.benchmarks import read_benchmarks
from optlab.analysis.entry import Entry, Row
from optlab.analysis.folders import read_folder, split_by_hardware, without_repeated_tables
from optlab.analysis.group import Group, build_group
from optlab.analysis.rows import KEYS, TRIAL_KEYS, trial_row
from optlab.analysis.settings import budget_of
from optlab.errors import InputError
from optlab.store.folder import Warn


@dataclass(frozen=True, kw_only=True)
class Comparison:
    name: str
    groups: list[Group]
    not_run: list[Entry]
    notes: list[str]
    whole_curves: bool

    @property
    def entries(self) -> list[Entry]:
        return [entry for group in self.groups for entry in group.entries]

    @cached_property
    def rows(self) -> list[Row]:
        """One row for each cell that has a result. All have the same keys."""
        return _with_same_keys([entry.row for entry in self.entries])

    @cached_property
    def trial_rows(self) -> list[Row]:
        if not self.whole_curves:
            raise ValueError("trial rows need read_comparison(..., whole_curves=True)")
        return _with_same_keys([trial_row(e, sample) for e in self.entries for sample in e.samples])

    def keys(self, trials: bool = False) -> list[str]:
        rows = self.trial_rows if trials else self.rows
        return list(rows[0]) if rows else [*KEYS, *(TRIAL_KEYS if trials else ())]


def read_comparison(
    paths: Iterable[Path | str],
    warn: Warn,
    *,
    whole_curves: bool = False,
    target_loss: float | None = None,
) -> Comparison:
    """Merge result folders and pytest-benchmark files. `warn` is called for each corrupt file."""
    names = []
    same: dict[str, list[Entry]] = defaultdict(list)
    firsts: dict[tuple[str, str], Entry] = {}
    for path in {Path(path).resolve(): Path(path) for path in paths}.values():
        name, found = _read(path, warn, whole_curves)
        names.append(name)
        for entry in found:
            same[entry.id].append(entry)
            firsts.setdefault((entry.group, entry.id), entry)
    requested: dict[str, list[Entry]] = defaultdict(list)
    for first in without_repeated_tables(list(firsts.values())):
        copies = [first, *(entry for entry in same[first.id] if entry is not first)]
        requested[first.group].extend(split_by_hardware(copies))

    for cells in requested.values():
        _disambiguate_labels(cells)
    started = [cells for cells in requested.values() if any(entry.samples for entry in cells)]
    groups = [
        build_group(title, cells, target_loss)
        for title, cells in zip(_titles([cells[0] for cells in started]), started, strict=True)
    ]
    for group in groups:
        group.warnings += caveats.warnings_on(group)
        group.notes += caveats.notes_on(group)
    waiting = [entry for cells in requested.values() for entry in cells if not entry.samples]
    return Comparison(
        name=", ".join(dict.fromkeys(names)),
        groups=groups,
        not_run=waiting,
        notes=list(caveats.not_run(waiting)),
        whole_curves=whole_curves,
    )


def _read(path: Path, warn: Warn, whole_curves: bool) -> tuple[str, list[Entry]]:
    if path.is_dir():
        return read_folder(path, warn, whole_curves)
    if path.exists():
        return read_benchmarks(path)
    raise InputError(f"{path}: does not exist. Name a folder that `optlab run` wrote.")


def _with_same_keys(rows: list[Row]) -> list[Row]:
    blank = dict.fromkeys(key for row in rows for key in row)
    return [blank | row for row in rows]


def _axis_labels(entry: Entry) -> dict[str, str]:
    return entry.cell.labels if entry.cell else {}


def _settings(entry: Entry) -> dict[str, str]:
    if entry.cell is None:
        return {}
    settings = entry.cell.train.as_asked() | entry.cell.workload.options
    return {key: f"{key} {value}" for key, value in settings.items()}


def _distinct(
    texts: list[str], entries: Sequence[Entry], *aspects: Callable[[Entry], dict[str, str]]
) -> list[str]:
    """Disambiguate equal texts by appending the first aspect in which their entries differ."""
    texts = list(texts)
    for aspect in (*aspects, lambda entry: {"id": entry.id[:6]}):
        counts = Counter(texts)
        clashes: dict[str, dict[int, dict[str, str]]] = defaultdict(dict)
        for index, text in enumerate(texts):
            if counts[text] > 1:
                clashes[text][index] = aspect(entries[index])
        for facts in clashes.values():
            keys = dict.fromkeys(key for own in facts.values() for key in own)
            differing = [key for key in keys if len({own.get(key) for own in facts.values()}) > 1]
            for index, own in facts.items():
                if words := [own[key] for key in differing if key in own]:
                    texts[index] += f" ({', '.join(words)})"
    return texts


def _disambiguate_labels(cells: list[Entry]) -> None:
    labels = _distinct(
        [entry.label for entry in cells],
        cells,
        _axis_labels,
        lambda entry: {"hardware": entry.hardware} if entry.hardware else {},
        lambda entry: {"source": Path(entry.source).name},
    )
    for entry, label in zip(cells, labels, strict=True):
        entry.label = label


def _titles(firsts: list[Entry]) -> list[str]:
    def title(entry: Entry) -> str:
        workload, measure, device = (entry.names[key] for key in ("workload", "measure", "device"))
        parts = [
            workload,
            measure,
            entry.cell and budget_of(entry.cell.train, entry.cell.varied),
            device,
        ]
        return ", ".join(dict.fromkeys(part for part in parts if part))

    return _distinct([title(entry) for entry in firsts], firsts, _settings)
