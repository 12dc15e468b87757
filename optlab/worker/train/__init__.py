"""Building a run, the loop and the updaters. Nothing here knows a technique by name."""
