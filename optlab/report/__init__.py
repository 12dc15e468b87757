"""Showing a comparison: in the terminal, as Markdown or HTML, and as data. No torch."""

from optlab.report.formats import render, write
from optlab.report.terminal import print_table

__all__ = ["print_table", "render", "write"]
