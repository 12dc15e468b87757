"""The report as one HTML file, which needs no network."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from optlab import __version__
from optlab.analysis import caveats
from optlab.analysis.changes import environment
from optlab.analysis.comparison import Comparison
from optlab.analysis.entry import Entry, Row
from optlab.analysis.group import Group
from optlab.analysis.recommend import Recommendation
from optlab.analysis.settings import settings_of
from optlab.analysis.units import as_bytes, as_loss, as_seconds, unabridged
from optlab.files import cache_folder, write_text
from optlab.report import charts, summary
from optlab.report.advice import code_for, contenders_sentence, dropped_labels, report_advice, role
from optlab.report.chart_data import chart_records, ranked
from optlab.report.columns import Column, columns_for, interval, other_figures, seeds_needed
from optlab.report.headline import headline, headlines_by_memory, tiles
from optlab.report.text import visible
from optlab.store.folder import slug

_MORE = re.compile(r"(and [\d,]+ more)")
_SHORT_NOTE = 200
"""In characters. Longer notes start folded, so that the table is on the first screen."""
_SENT_OF_A_CHART = ("spec", "title", "caption", "needs", "kind", "most", "source", "distinct")


def render_html(comparison: Comparison) -> str:
    cells_in_all = len(comparison.entries)
    sections = [_section(group, cells_in_all) for group in comparison.groups]
    anchors: Counter[str] = Counter()
    for section in sections:
        anchors[anchor := slug(section["name"])] += 1
        section["anchor"] = f"{anchor}.{anchors[anchor]}".removesuffix(".1")
    used = {figure.name: figure for section in sections for figure in section["figures"]}
    data = {
        "groups": [section["data"] for section in sections],
        "figures": {
            name: {key: getattr(figure, key) for key in _SENT_OF_A_CHART}
            for name, figure in used.items()
        },
        # Charts take the page's ink, so that dark mode and printing need no new drawing.
        "onPage": charts.theme("currentColor", "rgba(128, 140, 152, 0.25)"),
        "onPaper": charts.ON_PAPER,
    }
    # With no "<" in it, nothing in the data can end its script element.
    as_json = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return _template().render(
        comparison=comparison,
        notes=_openable(comparison.notes, lambda: caveats.not_run(comparison.not_run)),
        sections=sections,
        version=__version__,
        data=Markup(as_json),
        vega=Markup(vega_script()),
        style=Markup(_asset("page.css")),
        script=Markup(_asset("charts.js") + _asset("page.js")),
    )


def _asset(name: str) -> str:
    return (files("optlab.report") / "page" / name).read_text(encoding="utf-8")


@cache
def _template() -> jinja2.Template:
    jinja = jinja2.Environment(
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    return jinja.from_string(_asset("page.html.j2"))


def _section(group: Group, cells_in_all: int) -> dict[str, Any]:
    advice = report_advice(group)
    order = ranked(advice)
    data = chart_records(group, order, cells_in_all)
    columns = columns_for([advice.row(entry) for entry in order])
    if advice.search:  # whose speed-up comes from a shorter schedule, and not from a crossing
        columns = [column for column in columns if column.key != "seconds_to_target"]
    facets = {entry: _facets(entry) for entry in group.entries}
    choices = {
        key: list(dict.fromkeys(own.get(key, "") for own in facets.values()))
        for key in dict.fromkeys(key for own in facets.values() for key in own)
    }
    filters = {key: values for key, values in choices.items() if len(values) > 1}
    for entry, record in zip(order, data["cells"], strict=True):
        places = [values.index(facets[entry].get(key, "")) for key, values in filters.items()]
        record |= {"filters": places, "needed": entry.row["needed_bytes"] if entry.ok else None}
    largest = max((entry.row["needed_bytes"] or 0 for entry in group.ok), default=0)
    within = [(size, visible(text)) for size, text in headlines_by_memory(advice)]
    code = code_for(advice)
    notes = _openable(
        advice.notes + group.notes, lambda: [*report_advice(group).notes, *caveats.notes_on(group)]
    )
    first_notes = [note for note in notes if len("".join(note[0])) <= _SHORT_NOTE][:3]
    return {
        "group": group,
        "advice": advice,
        "name": summary.suite_name(group),
        "subtitle": summary.subtitle(group),
        "headline": headline(advice),
        "tiles": tiles(advice),
        "contenders": _openable(
            [contenders_sentence(advice)], lambda: [contenders_sentence(advice)]
        ),
        "warnings": _openable(group.warnings, lambda: caveats.warnings_on(group)),
        "first_notes": first_notes,
        "other_notes": [note for note in notes if note not in first_notes],
        "legend": summary.legend(group, target=not advice.search),
        "code": code and Markup.escape(code),
        "dropped": dropped_labels(advice.search) if advice.search else {},
        "columns": columns,
        "filters": filters,
        "memory_unit": largest and ("GB" if largest >= 1e9 else "MB"),
        "lines": (
            _line(advice, entry, columns) | {"color": record["color"]}
            for entry, record in zip(order, data["cells"], strict=True)
        ),
        "figures": charts.figures_for(group, data),
        "data": data | {"within": within},
    }


def _facets(entry: Entry) -> dict[str, str]:
    """What the table can be filtered by."""
    axes = entry.cell.labels if entry.cell else {k: v for k, v in entry.names.items() if v}
    return {"status": entry.status} | axes


def _openable(texts: list[str], write: Callable[[], Iterable[str]]) -> list[tuple[list[str], str]]:
    """Each text split at its "and 21 more", and the same text with every name.

    `write` gives the texts again, in the same order.
    """
    if not any(map(_MORE.search, texts)):
        return [([text], text) for text in texts]
    with unabridged():
        pairs = zip(texts, write(), strict=True)
        return [([text] if text == whole else _MORE.split(text), whole) for text, whole in pairs]


def _sort_value(column: Column, row: Row) -> str:
    if column.key == "loss_gap" and row["loss_call"] == "baseline":
        return "0"
    shown = row.get(column.key) is not None and column.write(row)
    return f"{row[column.key]:.8g}" if shown else ""


def _line(advice: Recommendation, entry: Entry, columns: list[Column]) -> dict[str, Any]:
    row = advice.row(entry)
    standing = advice.standings.get(entry)
    cells = [
        (
            column.write(row),
            _sort_value(column, row),
            row.get(column.verdict_key or "") or "",
            interval(row, column.key),
            seeds_needed(column, row),
        )
        for column in (columns if entry.ok else ())
    ]
    # Show a failed check from any seed in preference to a passed one.
    evidence = {e[:2]: e for s in reversed(entry.samples) for e in s.evidence}
    evidence |= {e[:2]: e for s in entry.samples for e in s.evidence if not e[3]}
    return {
        "entry": entry,
        "tags": [
            tag
            for tag in (role(advice, entry), "baseline" * (entry is advice.group.baseline))
            if tag
        ],
        "cells": cells,
        "why": standing.why if standing and entry.ok else None,
        "evidence": list(evidence.values()),
        "seeds": [_seed(sample) for sample in entry.samples],
        "facts": {
            "Figures": _pairs(_figures(entry)),
            "Settings": _pairs(settings_of(entry.cell) if entry.cell else {}),
            "Environment": _pairs(environment(entry)),
        },
    }


def _figures(entry: Entry) -> dict[str, str]:
    row = entry.row
    sizes = {k: as_bytes(v) for k, v in row.items() if k.endswith("_bytes") and v is not None}
    counts = ("parameters", "tokens_per_second", "steps_to_target", "samples_to_target")
    return {key: f"{row[key]:,.0f}" for key in counts if row[key]} | sizes | other_figures(row)


def _seed(sample: Any) -> str:
    parts = [sample.status, sample.reason]
    if sample.val_loss is not None:
        parts.append(f"loss {as_loss(sample.val_loss)}")
    if sample.step_seconds:
        parts.append(f"{as_seconds(sample.step_seconds)} a step")
    return f"seed {sample.seed}: " * (sample.seed is not None) + ", ".join(filter(None, parts))


def _pairs(facts: dict[str, str]) -> str:
    return " · ".join(f"{key}: {value}" for key, value in facts.items())


def vega_script() -> str:
    """Vega's JavaScript, escaped for a script element. Cached, as bundling takes seconds."""
    path = cache_folder() / f"vega-{version('vl-convert-python')}.js"
    with suppress(OSError, UnicodeDecodeError):
        stamp, _, script = path.read_bytes().decode().partition("\n")
        if stamp == _stamp(script):
            return script

    import vl_convert

    # Its stub wrongly requires `snippet`; without one, the bundle defines `vegaEmbed`.
    bundle = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    script = re.sub(r"<(?=/script|!--)", r"\\x3c", bundle, flags=re.IGNORECASE)
    with suppress(OSError):
        write_text(path, f"{_stamp(script)}\n{script}")
    return script


def _stamp(script: str) -> str:
    return f"// {hashlib.sha256(script.encode()).hexdigest()}"
