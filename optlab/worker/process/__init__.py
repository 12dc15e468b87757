"""The fork server, its jobs and their outcomes."""
