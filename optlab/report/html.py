"""The report as one HTML file, which needs no network."""

import hashlib
import json
import re
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from importlib.resources import files
from typing import Any

import jinja2
from markupsafe import Markup

from optlab import __version__
from optlab.analysis.changes import environment
from optlab.analysis.comparison import Comparison
from optlab.analysis.entry import Entry
from optlab.analysis.group import Group
from optlab.analysis.recommend import Recommendation, recommend
from optlab.analysis.settings import settings_of
from optlab.analysis.units import as_bytes, as_loss, as_seconds
from optlab.catalog import AXES
from optlab.files import cache_folder, write_text
from optlab.report import charts, summary
from optlab.report.advice import code_for, contenders_sentence, dropped_labels, report_advice, role
from optlab.report.chart_data import chart_records, ranked
from optlab.report.columns import Column, columns_for, interval, other_figures, seeds_needed
from optlab.report.text import visible

_BESTS: tuple[tuple[str, str, str, Any], ...] = (
    ("loss", "Lowest loss", "val_loss", as_loss),
    ("throughput", "Fastest step", "step_seconds", as_seconds),
    ("memory", "Least peak memory", "peak_bytes", as_bytes),
)


def render_html(comparison: Comparison) -> str:
    cells_in_all = len(comparison.entries)
    sections = [_section(group, cells_in_all) for group in comparison.groups]
    used = {figure.name: figure for section in sections for figure in section["figures"]}
    data = {
        "groups": [section["data"] for section in sections],
        "figures": {
            name: {"spec": f.spec, "needs": f.needs, "most": f.most, "source": f.source}
            for name, f in used.items()
        },
        "light": charts.theme("#1f2933", "#e2e6ea"),
        "dark": charts.theme("#dfe5eb", "#333c46"),
    }
    # With no "<" in it, nothing in the data can end its script element.
    as_json = json.dumps(data, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    return _template().render(
        comparison=comparison,
        sections=sections,
        version=__version__,
        data=Markup(as_json),
        vega=Markup(vega_script()),
        style=Markup(_asset("page.css")),
        script=Markup(_asset("page.js")),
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
    columns = columns_for([entry.row for entry in order])
    choices = {
        key: list(dict.fromkeys(str(entry.row[key]) for entry in group.entries))
        for key in ("status", *AXES, *(group.baseline.cell.varied if group.baseline.cell else ()))
    }
    filters = {key: values for key, values in choices.items() if len(values) > 1}
    code = code_for(advice)
    return {
        "group": group,
        "advice": advice,
        "contenders": contenders_sentence(advice),
        "subtitle": summary.subtitle(group),
        "legend": summary.legend(group),
        "bests": _bests(group),
        "code": code and Markup.escape(code),
        "dropped": dropped_labels(advice.search) if advice.search else {},
        "columns": columns,
        "filters": filters,
        "lines": (_line(advice, entry, columns, filters) for entry in order),
        "figures": charts.figures_for(data),
        "data": data,
    }


def _bests(group: Group) -> list[dict[str, Any]]:
    found = []
    for objective, title, key, form in _BESTS if len(group.ok) > 1 else ():
        advice = recommend(group, objective)
        if advice.winner:
            value, label = form(advice.winner.row[key]), advice.winner.label
            found.append(
                {
                    "title": title,
                    "value": value,
                    "label": label,
                    "close": len(advice.contenders) - 1,
                }
            )
    return found


def _line(
    advice: Recommendation, entry: Entry, columns: list[Column], filters: dict[str, list[str]]
) -> dict[str, Any]:
    row = entry.row
    standing = advice.standings.get(entry)
    cells = [
        (
            column.write(row),
            "" if row.get(column.key) is None else f"{row[column.key]:.8g}",
            row.get(column.verdict_key or "") or "",
            ", ".join(filter(None, [interval(row, column.key), seeds_needed(column, row)])),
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
        "filters": " ".join(str(values.index(str(row[key]))) for key, values in filters.items()),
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
