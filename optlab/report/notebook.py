"""Progress and results in Jupyter: plain HTML with pictures, which needs no widget or script."""

import base64
import io
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from html import escape
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from optlab.analysis.comparison import Comparison
from optlab.analysis.group import Group
from optlab.analysis.recommend import Recommendation
from optlab.report import summary
from optlab.report.advice import contenders_sentence, dropped_labels, report_advice
from optlab.report.columns import columns_for, with_interval
from optlab.report.formats import NoChartsError, drawing_charts
from optlab.report.progress import ProgressDisplay
from optlab.report.text import visible
from optlab.schema.result import Result
from optlab.schema.trial import Trial

if TYPE_CHECKING:
    import pandas as pd

_MOST_CHARTS = 3
_LAST_LINES = 4
_SECONDS_BETWEEN_UPDATES = 1.0
_LEFT = ' style="text-align:left"'
_COLOURS = {"better": "#009e73", "worse": "#d55e00"}


def progress_display(shown: bool) -> ProgressDisplay:
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if shown and hasattr(shell, "kernel"):
        return NotebookProgress()
    return ProgressDisplay(quiet=not shown)


class NotebookProgress(ProgressDisplay):
    """One output that updates in place, since every line printed would be an output of its own."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        super().__init__(console=Console(force_jupyter=False, force_terminal=False))
        self._lines: list[str] = []
        self._warnings: list[str] = []
        self._shares: dict[str, float] = {}
        self._drawn_at = 0.0
        self._output = DisplayHandle()
        self._output.display({"text/plain": ""}, raw=True)

    def __exit__(self, *failure: object) -> None:
        super().__exit__(*failure)
        self._draw(ended=True)

    def say(self, message: str, style: str = "") -> None:
        self._lines.append(visible(message))
        self._draw()

    def warn(self, message: str) -> None:
        self._warnings.append(f"warning: {visible(message)}")
        self._draw()

    def planned(self, missing: list[Trial], stored: int) -> None:
        self._shares = {trial.id: 0.0 for trial in missing}
        super().planned(missing, stored)

    def progressed(self, trial: Trial, step: int, loss: float | None) -> None:
        super().progressed(trial, step, loss)
        self._shares[trial.id] = step / trial.cell.train.steps
        if time.monotonic() - self._drawn_at > _SECONDS_BETWEEN_UPDATES:
            self._draw()

    def finished(self, result: Result) -> None:
        self._shares[result.trial.id] = 1.0
        super().finished(result)

    def _draw(self, ended: bool = False) -> None:
        self._drawn_at = time.monotonic()
        parts = [_tag("p", warning) for warning in self._warnings]
        lines = self._lines if ended else self._lines[-_LAST_LINES:]
        log = _tag("pre", "\n".join(lines))
        if not ended:
            done = sum(self._shares.values()) / max(len(self._shares), 1)
            parts += [f'<progress value="{done:.3f}"></progress>', log]
        else:
            parts.append(_folded("Progress", log) if len(lines) > _LAST_LINES else log)
        text = "\n".join([*self._warnings, *lines])
        self._output.update({"text/html": "".join(parts), "text/plain": text}, raw=True)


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
            yield f"<p>To decide, run: {_tag('code', visible(advice.next))}</p>"
    if group.ok:
        yield _table(group)
    failures = [f"{status}: {labels}: {why}" for labels, status, why in summary.failures(group)]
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
