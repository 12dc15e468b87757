"""The checks of `optlab selftest` that are not trials. Each takes a device, and is one job."""
