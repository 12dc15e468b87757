"""Synthetic results for the kinds of suite that a table must suit."""

from support.results import cell, matrix, repeats, write

from optlab.schema.result import Tuning

NAMES = ("adamw / fp32", "compact-muon / bf16-mixed", "schedulefree-adamw / bf16-mixed")


def _three(cells, **fields):
    return [
        trial
        for index, of in enumerate(cells)
        for trial in repeats(
            of,
            [2.3 - 0.2 * index + 0.01 * seed * (1 + index) for seed in range(3)],
            0.01 * (1 + index / 4),
            lr=0.003 * (1 + index),
            **fields,
        )
    ]


def tuned_with_metrics(path):
    cells = [cell(name) for name in NAMES]
    tuning = {"points": [({"lr": 0.001}, 2.5), ({"lr": 0.003}, 2.3)], "best": {"lr": 0.003}}
    tunings = [
        Tuning(group=of.group, optimizer=of.label, cells=[of.id], at_edge=False, **tuning)
        for of in cells
    ]
    metrics = {"f1_macro": 0.8125, "perplexity": 9.97}
    return write(path, _three(cells, metrics=metrics), tunings=tunings)


def equal_time(path):
    steps = zip(NAMES, (1000, 800, 667), strict=True)
    cells = [cell(name).with_train(seconds=10.0, steps=count) for name, count in steps]
    return write(path, _three(cells))


def forty_cells(path):
    trials = matrix(optimizers=10, precisions=("fp32", "tf32"))
    relabelled = (
        each.model_copy(update={"trial": each.trial.model_copy(update={"cell": _slashed(each)})})
        for each in trials
    )
    return write(path, list(relabelled))


def _slashed(result):
    return result.trial.cell.replace(label=result.trial.cell.label.replace(" ", " / "))
