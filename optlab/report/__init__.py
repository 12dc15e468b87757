"""Showing a comparison: in the terminal, as Markdown or HTML, and as data. No torch."""
