"""`optlab search`: estimate, probe, race, confirm, and measure the speed-up.

Every decision follows from the results so far, the time spent included, so replaying the stored
results resumes a search.
"""
