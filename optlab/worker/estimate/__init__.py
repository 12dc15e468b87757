"""Memory without a run: a cell on fake tensors, for `optlab plan` and `optlab estimate`."""
