"""The report as Markdown, with its charts as SVG files in a folder beside it."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from optlab.analysis.comparison import Comparison
from optlab.analysis.entry import Row
from optlab.analysis.group import Group
from optlab.files import write_text
from optlab.report import findings, summary
from optlab.report.advice import contenders_sentence, report_advice
from optlab.report.columns import columns_for, metric_columns, with_interval
from optlab.report.text import for_markdown, visible

Pictures = Mapping[Group, Sequence[tuple[str, str]]]
"""For each group, the title and relative path of each chart."""


def render_markdown(
    comparison: Comparison, trials: bool = False, pictures: Pictures | None = None
) -> str:
    blocks = [f"# {for_markdown(comparison.name)}", *map(for_markdown, comparison.notes)]
    for group in comparison.groups:
        blocks += _section(comparison, group, trials)
        blocks += (f"![{title}]({quote(path)})" for title, path in (pictures or {}).get(group, ()))
    return "\n\n".join(blocks) + "\n"


def _section(comparison: Comparison, group: Group, trials: bool) -> Iterator[str]:
    advice = report_advice(group)
    yield f"## {for_markdown(group.title)}"
    yield f"**{for_markdown(advice.verdict)}** {for_markdown(contenders_sentence(advice))}".strip()
    if advice.next:
        yield f"{advice.next_heading}, run:\n\n    {visible(advice.next)}"
    yield for_markdown(f"{summary.subtitle(group)}. {summary.legend(group)}")
    for warning in group.warnings:
        yield f"> **Warning:** {for_markdown(warning)}"
    yield _table(group, *summary.lines(comparison, group, trials))
    remarks = [f"{status}: {line}" for status, line in findings.failures(group)]
    if remarks := remarks + advice.notes + group.notes:
        yield "\n".join(f"- {for_markdown(remark)}" for remark in remarks)


def _table(group: Group, labels: list[str], rows: list[Row]) -> str:
    columns = list({x.key: x for x in (*columns_for(rows), *metric_columns(group, rows))}.values())
    lines = [
        ["cell", "status", *(for_markdown(column.title) for column in columns)],
        [":--", ":--", *("--:" for _ in columns)],
    ]
    for label, row in zip(labels, rows, strict=True):
        figures = (with_interval(column, row) for column in columns)
        lines.append([for_markdown(label), for_markdown(row["status"]), *figures])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def write_pictures(comparison: Comparison, page: Path) -> Pictures:
    # Imported here, since altair and Vega take seconds to load.
    import vl_convert

    from optlab.report import charts

    folder = page.with_name(f"{page.stem}-charts")
    pictures = {}
    for number, group in enumerate(comparison.groups, 1):
        links = []
        for chart, spec in charts.standalone_specs(group).items():
            name = f"{number}-{chart}.svg"
            write_text(folder / name, vl_convert.vegalite_to_svg(spec))
            links.append((spec["title"]["text"], f"{folder.name}/{name}"))
        pictures[group] = links
    return pictures
