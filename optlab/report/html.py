"""The report as one HTML file."""

from markupsafe import escape

from optlab.analysis.comparison import Comparison
from optlab.report.formats import render


def render_html(comparison: Comparison) -> str:
    return f'<!doctype html><meta charset="utf-8"><pre>{escape(render(comparison, "table"))}</pre>'
