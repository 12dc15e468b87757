"""The charts of a Markdown report, as SVG files in a folder beside it."""

from pathlib import Path

import vl_convert

from optlab.analysis.comparison import Comparison
from optlab.files import write_text
from optlab.report import charts
from optlab.report.advice import report_advice
from optlab.report.chart_data import cell_records, ranked, tuning_records
from optlab.report.markdown import Pictures


def write_pictures(comparison: Comparison, page: Path) -> Pictures:
    folder = page.with_name(f"{page.stem}-charts")
    pictures = {}
    for number, group in enumerate(comparison.groups, 1):
        order = ranked(report_advice(group))
        records = cell_records(group, order, len(comparison.entries))
        data = {"cells": records, "tuning": tuning_records(group)}
        links = []
        for figure in charts.figures_for(data):
            spec = charts.with_data(figure, figure.choose(data[figure.source]))
            # A white ground keeps the picture legible on a dark page too.
            look = {"config": charts.theme("#1f2933", "#dde2e7"), "background": "white"}
            title = {"text": figure.title, "subtitle": figure.caption}
            name = f"{number}-{figure.name}.svg"
            svg = vl_convert.vegalite_to_svg({"width": 520} | spec | look | {"title": title})
            write_text(folder / name, svg)
            links.append((figure.title, f"{folder.name}/{name}"))
        pictures[group] = links
    return pictures
