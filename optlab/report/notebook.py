"""Results in Jupyter: plain HTML with pictures, which needs no widget or script."""

import base64
import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from optlab.analysis.comparison import Comparison
from optlab.analysis.group import Group
from optlab.analysis.recommend import Recommendation
from optlab.report import findings, summary
from optlab.report.advice import contenders_sentence, dropped_labels, report_advice
from optlab.report.columns import columns_for, with_interval
from optlab.report.formats import NoChartsError, drawing_charts
from optlab.report.text import visible

if TYPE_CHECKING:
    import pandas as pd

_MOST_CHARTS = 3
_LEFT = ' style="text-align:left"'
_COLOURS = {"better": "#009e73", "worse": "#d55e00"}


def showing_report(frame: "pd.DataFrame", comparison: Comparison, folder: Path) -> "pd.DataFrame":
    """The frame shows as the report until it is changed. Its copies and slices never do."""
    original = frame.copy()

    def bundle(**_: Any) -> dict[str, str] | None:
        if not frame.equals(original):
            return None
        return {"text/html": report_html(map(report_advice, comparison.groups), folder)}

    # On this one object: a subclass would fail comparisons with a DataFrame, and enter pickles.
    object.__setattr__(frame, "_repr_mimebundle_", bundle)
    return frame


class _Shown:
    """Data that Jupyter shows as `html()`. It is copied and pickled as the plain data."""

    html: Callable[[], str]

    def showing(self, html: Callable[[], str]) -> Any:
        self.html = html
        return self

    def _repr_html_(self) -> str:
        return self.html()

    def __reduce__(self) -> tuple[Any, ...]:
        plain = type(self).__bases__[-1]
        return plain, (plain(self),)


class ShownDict(_Shown, dict[str, Any]):
    pass


class ShownList(_Shown, list[Any]):
    pass


def printed_html(write: Callable[[Console], None]) -> str:
    """What a command would print."""
    text = io.StringIO()
    write(Console(file=text, width=120, force_jupyter=False, force_terminal=False))
    return _tag("pre", text.getvalue())


def report_html(advice: Iterable[Recommendation], folder: Path) -> str:
    parts = [part for each in advice for part in _section(each)]
    if (page := folder / "report.html").exists():
        parts.append(_tag("p", f"The whole report, with every chart: {visible(str(page))}"))
    # Without these classes, Jupyter would typeset a label that has two dollar signs.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _section(advice: Recommendation) -> Iterator[str]:
    group = advice.group
    yield _tag("h4", visible(group.title))
    yield _tag("p", visible(summary.subtitle(group)))
    if len(group.ok) > 1 or advice.stop_step or advice.search:
        verdict = f"{advice.verdict} {contenders_sentence(advice)}"
        yield f"<p>{_tag('strong', visible(verdict))}</p>"
        if advice.next:
            yield f"<p>{advice.next_heading}, run: {_tag('code', visible(advice.next))}</p>"
    if group.ok:
        yield _table(group)
    failures = [f"{status}: {line}" for status, line in findings.failures(group)]
    yield _list([*failures, *(f"warning: {each}" for each in group.warnings)])
    if advice.search and (dropped := dropped_labels(advice.search)):
        yield _folded("Dropped", _list(f"{label}: {why}" for label, why in dropped.items()))
    if notes := list(filter(None, [*advice.notes, *group.notes, summary.legend(group)])):
        yield _list(f"note: {note}" for note in notes)
    with suppress(NoChartsError), drawing_charts():  # the run has said that they are missing
        yield from _charts(group)


def _table(group: Group) -> str:
    columns = columns_for([entry.row for entry in group.ok])
    lines = []
    for entry in group.ok:
        cells = [_tag("th", visible(entry.label), _LEFT)]
        for column in columns:
            call = entry.row.get(column.verdict_key or "")
            text = (
                with_interval(column, entry.row) if call == "unclear" else column.write(entry.row)
            )
            colour = f";color:{_COLOURS[call]}" if call in _COLOURS else ""
            cells.append(_tag("td", text, f' style="white-space:nowrap{colour}"'))
        lines.append(f"<tr>{''.join(cells)}</tr>")
    head = "".join(_tag("th", visible(x.title), f' title="{escape(x.help)}"') for x in columns)
    table = f"<thead><tr><th></th>{head}</tr></thead><tbody>{''.join(lines)}</tbody>"
    return f'<div style="overflow-x:auto"><table class="dataframe">{table}</table></div>'


def _charts(group: Group) -> Iterator[str]:
    import vl_convert

    from optlab.report.charts import standalone_specs

    for spec in list(standalone_specs(group).values())[:_MOST_CHARTS]:
        picture = base64.b64encode(vl_convert.vegalite_to_svg(spec).encode()).decode()
        title = escape(spec["title"]["text"])
        yield f'<img alt="{title}" src="data:image/svg+xml;base64,{picture}">'


def _tag(name: str, text: str, attributes: str = "") -> str:
    return f"<{name}{attributes}>{escape(text)}</{name}>"


def _list(items: Iterable[str]) -> str:
    return f"<ul>{''.join(_tag('li', visible(item)) for item in items)}</ul>"


def _folded(title: str, html: str) -> str:
    return f"<details>{_tag('summary', title)}{html}</details>"
