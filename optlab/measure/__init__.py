"""Timing, memory, and the process in which a trial runs."""
