"""Expanding a suite into cells, and deciding which can run. No torch."""
