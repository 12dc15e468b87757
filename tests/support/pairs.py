"""A covering array: runnable cells that between them hold every pair of values that can run."""

import itertools
from functools import cache

import numpy as np
import torch
from support.tiny_models import TiedLM, lm_loss
from support.trials import host

import optlab
from optlab import catalog
from optlab.catalog.traits import Trait
from optlab.config.suite import load_suite
from optlab.plan.cells import expand
from optlab.plan.rules import judge

AXES = tuple(axis for axis in catalog.AXES if axis != "parallel")
WORKLOAD = {"name": "gpt", "size": "tiny", "depth": 1, "context": 8}
# The time that inductor takes grows with the kernels, so its rows get a model without attention.
SMALLEST = {"target": "support.pairs:counting_model"}
TRAIN = {"steps": 12, "batch_size": 2, "eval_samples": 2, "eval_every": 0}
# Adapters of this rank are large enough for 8-bit state. A shared cache lets rows share graphs.
_OPTIONS = {
    "lora": {"rank": 64, "alpha": 64},
    "inductor": {"cold": False},
    "aot-eager": {"cold": False},
}
_IN_THE_GRAPH = ("precision", "layers", "adapter", "checkpointing", "cross_entropy")
_FREE_GRAPHS = (
    "",
    "fp32 plain none none full",
)  # so that most optimizers meet inductor on the quickest


def counting_model():
    data = [(torch.arange(15) + start) % 16 for start in range(16)]
    return optlab.Workload(model=TiedLM(width=64, depth=1), loss=lm_loss, train=data, val=data)


def written(name):
    return {"name": name, **_OPTIONS.get(name, {})}


def cells(mode, values):
    axes = {axis: [written(name) for name in names] for axis, names in values.items()}
    return expand(load_suite({"workload": WORKLOAD, "train": TRAIN, mode: axes}), host())


def names(cell):
    return {axis: cell.choices[axis].name for axis in AXES}


def pairs_in(row):
    return set(itertools.combinations(row.items(), 2))


def all_pairs():
    values = [[(axis, name) for name in catalog.techniques(axis)] for axis in AXES]
    return {pair for a, b in itertools.combinations(values, 2) for pair in itertools.product(a, b)}


def compiles_kernels(cell):
    """Such a row takes seconds to minutes, where others take a fraction of a second."""
    optimizer, compiler = cell.choices["optimizer"], cell.choices["compile"]
    return compiler.name == "inductor" or Trait.COMPILES_ITSELF in optimizer.traits


@cache
def covering_array():
    """Greedy: each next row is the one that adds the most new pairs for its cost."""
    candidates = _runnable()
    numbers = {}
    held = np.array(
        [
            [
                numbers.setdefault(pair, len(numbers))
                for pair in itertools.combinations(names(cell).items(), 2)
            ]
            for cell in candidates
        ]
    )
    costs = np.array([_cost(cell) for cell in candidates], dtype=float)
    costs *= 1 + 1e-3 * np.random.default_rng(0).random(len(costs))  # seeded tie-breaks
    graphs = np.unique([_graph(cell) for cell in candidates], return_inverse=True)[1]
    surcharges = np.array([300.0 * (_graph(cell) not in _FREE_GRAPHS) for cell in candidates])
    missing, rows = np.ones(len(numbers), dtype=np.int8), []
    while missing.any():
        best = np.argmax(missing[held].sum(axis=1) / (costs + surcharges))
        missing[held[best]] = 0
        surcharges[graphs == graphs[best]] = 0
        rows.append(candidates[best])
    [smallest] = load_suite({"workload": SMALLEST}).workloads
    return [row.replace(workload=smallest) if compiles_kernels(row) else row for row in rows]


def _runnable():
    values = {axis: list(catalog.techniques(axis)) for axis in AXES}
    for cell in cells("vary", values)[1:]:
        for axis in AXES:
            choice = cell.choices[axis]
            if any(need.unmet_reason(host()) for need in choice.needs):
                values[axis].remove(choice.name)
    # One compiler at a time, since the whole matrix is past a suite's limit.
    every = (x for name in values["compile"] for x in cells("matrix", values | {"compile": [name]}))
    return [cell for cell in every if judge(cell, host()).status == "runnable"]


def _cost(cell):
    return 1 + 10 * (cell.choices["compile"].name != "eager") + 20 * compiles_kernels(cell)


def _graph(cell):
    """What inductor would compile for a row, as text; empty if nothing."""
    row, optimizer = names(cell), cell.choices["optimizer"]
    parts = [row[axis] for axis in _IN_THE_GRAPH] if row["compile"] == "inductor" else []
    if Trait.COMPILES_ITSELF in optimizer.traits:
        parts += [optimizer.name, row["adapter"]]
    return " ".join(parts)
