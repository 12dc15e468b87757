"""Suites, cells, trials and results, and reading suite files. No torch."""
