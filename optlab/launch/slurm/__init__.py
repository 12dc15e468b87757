"""Running trials as Slurm jobs. No torch."""
