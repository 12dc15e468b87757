"""The stored records: cells, trials, results and their settings. No torch."""
