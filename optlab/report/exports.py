"""Rows and curves for other programs: JSON, CSV, Parquet and TensorBoard."""

import csv
import io
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from optlab.analysis.comparison import Comparison
from optlab.analysis.entry import Row
from optlab.errors import InputError
from optlab.files import replacing
from optlab.report.text import for_spreadsheet
from optlab.store.folder import slug


def rows_as_json(rows: Sequence[Row]) -> str:
    """A JSON list with one row on each line, which stays readable with long curves."""
    return "[\n" + ",\n".join(json.dumps(row, allow_nan=False) for row in rows) + "\n]\n"


def rows_as_csv(keys: Sequence[str], rows: Sequence[Row]) -> str:
    out = io.StringIO()
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(map(for_spreadsheet, keys))
    writer.writerows([_csv_field(row[key]) for key in keys] for row in rows)
    return out.getvalue()


def _csv_field(value: Any) -> Any:
    if isinstance(value, str):
        return for_spreadsheet(value)
    return json.dumps(value) if isinstance(value, list | bool) else value


def write_parquet(keys: Sequence[str], rows: Sequence[Row], path: Path) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.table({key: [row[key] for row in rows] for key in keys})
    with replacing(path) as temporary:
        pq.write_table(table, temporary)


def write_tensorboard(comparison: Comparison, folder: Path) -> None:
    """One run for each trial, at workload/cell/seed. Exporting again replaces its own files."""
    try:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.summary.writer.record_writer import RecordWriter
    except ImportError:
        raise InputError(
            "--format tensorboard needs tensorboard, which is not installed. "
            "Run: pip install tensorboard"
        ) from None
    if not any(sample.curves for entry in comparison.entries for sample in entry.samples):
        raise InputError(f"{comparison.name}: no trial has a curve to export.")

    taken: set[Path] = set()
    for group in comparison.groups:
        for entry in group.entries:
            home = first = folder / slug(group.title) / slug(entry.label)
            while home in taken:
                home = first.with_name(f"{home.name}-{entry.id[:6]}")
            taken.add(home)
            for sample in filter(lambda sample: sample.curves, entry.samples):
                path = home / f"seed-{sample.seed}" / "events.out.tfevents.optlab"
                # Times are rebuilt from the steady step time, for TensorBoard's relative axis.
                start = sample.finished_at.timestamp() if sample.finished_at else 0.0
                with replacing(path) as temporary, temporary.open("wb") as file:
                    writer = RecordWriter(file)
                    opening = Event(wall_time=start, file_version="brain.Event:2")
                    writer.write(opening.SerializeToString())
                    for tag, curve in sample.curves.items():
                        for step, y in zip(curve.steps.tolist(), curve.values, strict=True):
                            value = Summary.Value(tag=tag, simple_value=_as_float32(y))
                            time = start + step * (sample.step_seconds or 0.0)
                            event = Event(wall_time=time, step=step, summary=Summary(value=[value]))
                            writer.write(event.SerializeToString())


def _as_float32(value: float) -> float:
    return math.copysign(math.inf, value) if abs(value) > 3.4e38 else float(value)
