"""Builders of synthetic result folders, whose every figure the test chooses."""

import itertools
import random
from datetime import UTC, datetime, timedelta

from optlab import catalog
from optlab.analysis.comparison import read_comparison
from optlab.catalog.host import Host
from optlab.schema.result import Evidence, Memory, Provenance, Result, RunRecord, Series, Timing
from optlab.schema.settings import Train
from optlab.schema.trial import Cell, Choice, Trial
from optlab.store import ResultFolder

HOST = Host(device="cpu", cpu="Test CPU", python="3.11.9", packages={"torch": "2.13.0"})
OTHER_HOST = Host(device="cpu", cpu="Other CPU", python="3.11.9", packages={"torch": "2.13.0"})
AWKWARD_LABELS = [
    "</script><script>window.ran=1</script>",
    '<img src="x" onerror="window.ran=1">',
    "=1+1",
    "a|b",
    "[red]x[/red]",
    "../x",
    "\x1b[31mred\x1b]0;title\x07",
    "*a* `b` [c](d) {{ 7*7 }} 'é' \"q\" \\",
    "constructor",
    "__proto__",
    "<!--<script>",
]
_clock = itertools.count()


def now():
    return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=next(_clock))


def cell(label="adamw", *, steps=100, workload="gpt", measure="train", versions=None, **axes):
    """A cell. An axis's value is a name or a Choice; the optimizer is AdamW under `label`."""
    choices = {}
    for axis in catalog.AXES:
        value = axes.get(axis, catalog.default(axis).name)
        named = isinstance(value, str)
        choices[axis] = Choice(axis=axis, name=value, label=value) if named else value
    if not axes:
        choices["optimizer"] = Choice(
            axis="optimizer", name="adamw", label=label, options={"note": label}
        )
    return Cell(
        label=label,
        workload=Choice(axis="workload", name=workload, label=workload),
        choices=choices,
        measure=Choice(axis="measure", name=measure, label=measure),
        train=Train(steps=steps),
        device="cpu",
        versions=versions or {"torch": "2.13.0"},
    )


def result(of, seed=0, *, loss=2.0, seconds=0.01, peak=10**9, curve=None, **fields):
    """An ok result. Its validation loss falls from 4 to `loss`, unless `curve` gives the values."""
    purpose, blocks = fields.pop("purpose", "measure"), fields.pop("blocks", None)
    samples, steps = fields.pop("samples_per_step", 16), of.train.steps
    trial = Trial(cell=of, seed=seed, purpose=purpose)
    if fields.get("status") in ("invalid", "unavailable"):
        return Result(**{"trial": trial, "finished_at": now(), "host": HOST} | fields)
    if curve is None and loss is not None:
        curve = [loss + (4 - loss) * (1 - i / 5) ** 3 for i in range(6)]
    curves, losses = {}, []
    if curve:
        at = [round(steps * i / (len(curve) - 1)) for i in range(len(curve))]
        curves, loss = {"val_loss": Series(steps=at, values=curve)}, curve[-1]
        losses = [loss + (4 - loss) * (1 - i / steps) ** 3 for i in range(1, steps + 1)]
    defaults = {
        "trial": trial,
        "status": "ok",
        "finished_at": now(),
        "host": HOST,
        "provenance": Provenance(optlab="0.1.0", git_commit="abc1234def", git_dirty=False),
        "lr": 0.001,
        "val_loss": loss,
        "losses": losses,
        "curves": curves,
        "timing": Timing(
            step_seconds=seconds,
            samples_per_step=samples,
            blocks=blocks or [(10, 10 * seconds)] * 8,
            shares={"data": 0.05, "forward": 0.3, "backward": 0.5, "optimizer": 0.15},
        ),
        "memory": Memory(
            parameters=peak // 32,
            weight_bytes=peak // 8,
            grad_bytes=peak // 8,
            state_bytes=peak // 4,
            activation_bytes=peak // 3,
            peak_bytes=peak,
        ),
        "evidence": [Evidence(technique=of.label, claim="moves", observed="moved", holds=True)],
    }
    return Result(**defaults | fields)


def repeats(of, losses=(2.0, 2.1, 2.2), seconds=0.01, **fields):
    """A result for each loss, on seeds 0, 1 and so on. `seconds` is one time or one for each."""
    times = seconds if isinstance(seconds, list | tuple) else [seconds] * len(losses)
    pairs = enumerate(zip(losses, times, strict=True))
    return [result(of, seed, loss=loss, seconds=time, **fields) for seed, (loss, time) in pairs]


def write(path, results, *, cells=None, name="suite", record=True, **fields):
    """Store results, and the record of a run that asked for `cells`: by default, theirs."""
    folder = ResultFolder(path)
    (path / "trials").mkdir(parents=True, exist_ok=True)
    for one in results:
        folder.result_path(one.trial).write_text(one.model_dump_json(), encoding="utf-8")
    if record:
        measured = [one.trial for one in results if one.trial.purpose == "measure"]
        cells = cells or list({trial.cell.id: trial.cell for trial in measured}.values())
        defaults = {
            "seeds": sorted({trial.seed for trial in measured}) or [0],
            "suite": {"cells": [one.id for one in cells], "run": next(_clock)},
        }
        folder.write_run(RunRecord(name=name, started_at=now(), cells=cells, **defaults | fields))
    return path


def read(*paths, **options):
    def refuse(message):
        raise AssertionError(f"unexpected warning: {message}")

    return read_comparison(paths, refuse, **options)


def rows(*paths, **options):
    return {row["label"]: row for row in read(*paths, **options).rows}


def matrix(optimizers=4, seeds=3, steps=100, compilers=("eager", "inductor"), precisions=None):
    """A plausible suite, with refused, diverged, emulated and compiled cells among the ok ones."""
    rng = random.Random(0)
    known = list(catalog.techniques("optimizer"))
    names = [known[i] if i < len(known) else f"mine-{i}" for i in range(optimizers)]
    for index, optimizer in enumerate(names):
        quality, cost, size = rng.uniform(1.9, 2.5), rng.uniform(1, 1.6), rng.uniform(0.5, 1)
        for precision, compiler in itertools.product(precisions or ("fp32", "tf32"), compilers):
            label = " ".join([optimizer, precision, compiler])
            of = cell(
                label, steps=steps, optimizer=optimizer, precision=precision, compile=compiler
            )
            compiled, half = compiler != "eager", "16" in precision
            for seed in range(seeds):
                if precision == "tf32":
                    yield result(of, seed, status="unavailable", reason="tf32 needs a CUDA device.")
                    continue
                failed = {"status": "diverged", "reason": "the loss was NaN at step 31"}
                yield result(
                    of,
                    seed,
                    loss=quality + 0.03 * seed + rng.gauss(0, 0.004) + 0.02 * half,
                    seconds=0.05 * cost * (0.7 if compiled else 1) * rng.gauss(1, 0.004),
                    peak=int(8e9 * size * (0.7 if half else 1) * (0.9 if compiled else 1)),
                    emulated=precision.startswith("fp16"),
                    figures={"compile_cold_seconds": 0.9} if compiled else {},
                    **(failed if index == 3 and seed == 1 and not compiled else {}),
                )
