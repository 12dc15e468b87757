"""Compares a search with the full matrix of the same suite: check_search.py MATRIX SEARCH."""

import sys
from pathlib import Path

from optlab.analysis.comparison import read_comparison
from optlab.analysis.intervals import paired_gap
from optlab.schema.result import Result


def steps_trained(folder):
    """In every trial: calibration, tuning and seeds. Controls only measure the machine's noise."""
    results = (Result.model_validate_json(x.read_bytes()) for x in folder.glob("trials/*.json"))
    return sum(len(each.losses) for each in results if each.trial.purpose != "control")


def main(matrix, search):
    [full], [final] = (read_comparison([folder], print).groups for folder in (matrix, search))
    best = min(full.ok, key=lambda entry: entry.row["val_loss"])
    [winner] = [entry for entry in final.entries if entry.id == entry.run.search.winner]
    for name, entry in (("The matrix's best", best), ("The search's winner", winner)):
        row = entry.row
        print(f"{name}: {entry.label}, {row['val_loss']:.3f} in {row['steps']} steps")
    gap = paired_gap(winner.losses, best.losses, 1)
    call = gap.call(full.min_effect.for_loss(best.row["val_loss"]))
    print(f"Its gap on {gap.seeds} shared seeds: {gap.mean:+.3f} ± {gap.margin:.3f}, {call}")
    own, whole = steps_trained(search), steps_trained(matrix)
    print(f"Training steps: {own:,} of the matrix's {whole:,}, or {own / whole:.1%}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
