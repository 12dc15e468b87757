"""Reference models and their data."""
