"""Starting trials and collecting their results. No torch."""
