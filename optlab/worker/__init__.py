"""Everything that runs in a trial's process. The parent names a job here, and imports nothing."""
