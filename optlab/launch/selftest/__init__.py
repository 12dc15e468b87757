"""Running `optlab selftest`."""
