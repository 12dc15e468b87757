"""The report's tables as LaTeX, for `\\input` in a document that loads booktabs."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import replace

from rich.cells import cell_len

from optlab.analysis.comparison import Comparison
from optlab.analysis.entry import Row
from optlab.analysis.group import Group
from optlab.analysis.units import as_gap
from optlab.report import findings, summary
from optlab.report.advice import report_advice
from optlab.report.grid import GAP
from optlab.report.layout import Layout, fit
from optlab.report.text import visible

_WIDTH = 85
"""The characters of \\footnotesize that fit on a line of the article class."""
_SPREAD_WIDTH = 6
_BOLD_WIDTH = 1.2
_MOST_LINES = 40
"""A float cannot break across pages, so a longer table continues in another."""
_SPECIAL = {
    **{each: f"\\{each}" for each in "{}$&#_%"},
    **{each: f"{{{each}}}" for each in "[]*"},  # a row must not look like an argument of \\
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
}
_LATIN = "ßæÆøØœŒłŁ±µ"
_ACCENTED = re.compile("[A-Za-z][\u0300-\u0304\u0306-\u0308\u030a-\u030c\u0327]")
_GREEK = re.compile(r"GREEK SMALL LETTER (?!OMICRON|FINAL)([A-Z]+)")


def for_latex(text: str) -> str:
    escaped = "".join(map(_character, unicodedata.normalize("NFC", visible(text))))
    escaped = re.sub(r"(?<=\w)\\textquotesingle\{\}(?=\w)", "'", escaped)  # an apostrophe
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # -- and ,, are ligatures


def _character(character: str) -> str:
    if character.isascii() or character in _LATIN:
        return _SPECIAL.get(character, character)
    if ord(character) < 0x180 and _ACCENTED.fullmatch(unicodedata.normalize("NFD", character)):
        return character
    if ord(character) < 0x3CA and (greek := _GREEK.fullmatch(unicodedata.name(character, ""))):
        return f"$\\{greek[1].lower().replace('lamda', 'lambda')}$"
    # pdfLaTeX stops at a character that it has no font for, so there it gets the code.
    return rf"\ifdefined\Umathcode {character}\else{{[U+{ord(character):04X}]}}\fi{{}}"


def render_latex(comparison: Comparison, trials: bool = False) -> str:
    tables = [table for group in comparison.groups for table in _tables(comparison, group, trials)]
    return "\n\n".join([r"% Needs \usepackage{booktabs}.", *tables]) + "\n"


def _tables(comparison: Comparison, group: Group, trials: bool) -> Iterator[str]:
    labels, rows = summary.lines(comparison, group, trials)
    has_spread = any(row["val_loss_std"] is not None for row in rows)
    width = _WIDTH - _SPREAD_WIDTH * has_spread
    layout = fit(group, labels, rows, width)
    if not any(row["status"] == "ok" for row in rows):
        layout = replace(layout, columns=[])
    advice = report_advice(group)
    winner = advice.winner.label if advice.winner and len(group.ok) > 1 else None
    pages: list[list[str]] = [[]]
    used = 0
    for index, (label, row) in enumerate(zip(labels, rows, strict=True)):
        height = -(-cell_len(label) // layout.label_width)
        if (used := used + height) > _MOST_LINES and pages[-1]:
            pages.append([])
            used = height
        name = _breakable(label, layout.label_width)
        name = rf"\textbf{{{name}}}" if row["label"] == winner else name
        figures = [_figure(each.column.key, each.cells[index], row) for each in layout.columns]
        if row["status"] != "ok" or not figures:
            status = for_latex(row["status"])
            figures = [rf"\multicolumn{{{len(figures) or 1}}}{{c}}{{\emph{{{status}}}}}"]
        pages[-1].append(" & ".join([name, *figures]) + r" \\")

    # The warnings go with the figures, since a paper's reader sees no other part of the report.
    heading = f"{findings.heading(group)}."
    sentences = [f"{summary.subtitle(group)}.", advice.verdict * bool(winner)]
    sentences.append("Losses are means over seeds ± one standard deviation." * has_spread)
    sentences += [findings.legend(group, layout), *group.warnings]
    room = width - sum(GAP + each.width for each in layout.columns)
    wraps = max(map(cell_len, labels)) * _BOLD_WIDTH > room
    for index, lines in enumerate(pages):
        caption = " ".join(filter(None, [heading, *(["Continued."] if index else sentences)]))
        yield _table(caption, layout, lines, room / _WIDTH if wraps else None)


def _breakable(label: str, width: int) -> str:
    """A word that might not fit on a line may break anywhere."""
    words = visible(label).split(" ")
    return " ".join(
        r"\allowbreak{}".join(map(for_latex, word if cell_len(word) >= width else [word]))
        for word in words
    )


def _figure(key: str, cell: str, row: Row) -> str:
    text = re.sub(r"(?<![\w.])-(?=\d)", "$-$", for_latex(cell))
    text = re.sub(r"(?<=\d)x\b", r"$\\times$", text)
    if key == "val_loss" and row["val_loss_std"] is not None:
        spread = as_gap(row["val_loss_std"], row["val_loss"]).removeprefix("+")
        return rf"{text}{{\scriptsize$\pm${spread}}}"
    return text


def _table(caption: str, layout: Layout, lines: list[str], label_share: float | None) -> str:
    """Labels wrap at `label_share` of a line, if that is given."""
    titles = [for_latex(each.title) for each in layout.columns] or ["status"]
    first = rf"p{{{label_share:.2f}\linewidth}}" if label_share else "l"
    return "\n".join(
        [
            r"\begin{table}[htbp]",
            rf"\caption{{{for_latex(caption)}}}",
            r"\smallskip\centering\footnotesize\setlength{\tabcolsep}{3pt}",
            rf"\begin{{tabular}}{{@{{}}{first}{'r' * len(titles)}@{{}}}}",
            r"\toprule",
            " & ".join(["cell", *titles]) + r" \\",
            r"\midrule",
            *(r"\raggedright " * bool(label_share) + line for line in lines),
            r"\bottomrule",
            r"\end{tabular}",
            r"\end{table}",
        ]
    )
