"""Every technique in the catalog that runs without CUDA, on the simulated device."""

import math
from dataclasses import replace

import pytest
import torch
from support import simulated
from support.trials import cell, host, trial

from optlab import catalog
from optlab.catalog.traits import Trait

WORKLOAD = {"name": "gpt", "size": "tiny", "depth": 1}
TENSORS, MATRICES = 9, 4
"""That model's parameters, and the matrices in its block."""
TRAIN = {"steps": 8, "batch_size": 8, "eval_samples": 8, "eval_every": 0}

WAITS = {
    # The loss scaler must learn whether the gradients overflowed.
    **dict.fromkeys(("fp16-mixed", "fp16-master", "fp16-lean"), 1),
    # These libraries read several numbers of each tensor.
    **dict.fromkeys(("adafactor", "prodigy"), 2 * TENSORS),
    **dict.fromkeys(("dadapt-adam", "dadapt-adamw", "dadapt-sgd"), 2 * TENSORS),
    "prodigy-schedulefree": 2,  # the two sums of its step size
    "dadapt-adagrad": 5 * TENSORS,
    # Without Triton, our optimizers take their torch backend, which reads each count and sum.
    **dict.fromkeys(("compact-adamw", "compact-lion", "compact-sgd"), TENSORS),
    "compact-muon": TENSORS + MATRICES,
    "schedulefree-adamw-fused": TENSORS,
    "dadapt-adamw-fused": 3 * TENSORS,
    "prodigy-fused": 4 * TENSORS,
    "deepspeed": 5,  # The engine's own, for its norm, its overflow check and its timers.
}
"""How often a timed step may wait for the device. A technique that is not listed may not."""

ROUNDS_OTHERWISE = ("tf32", "compact-muon")
"""On an accelerator these multiply in fewer bits than on a CPU."""

FEWER_STEPS = {"dadapt-adamw-fused": 11}
"""Its loss then spikes, which turns one differing rounding into a difference of 2e-4."""

WITH = {
    "nf4": {"adapter": "lora"},
    "bnb-embedding": {"optimizer": "adamw-8bit"},
}
"""What a technique needs on other axes."""

CASES = {
    entry.name: {axis: entry.name, **WITH.get(entry.name, {})}
    for axis in catalog.AXES
    for entry in catalog.techniques(axis).values()
    if entry is not catalog.default(axis) or axis == "optimizer"
} | {
    name: {"workload": {"name": name, "size": "tiny"}}
    for name in catalog.techniques("workload")
    if name not in ("gpt", "hf")  # hf has no model of its own
}


def unmet_needs(made):
    """What a CPU lacks for a cell. The simulated device also has TF32, and needs no compiler."""
    choices = [each for each in made.choices.values() if each.name != "tf32"]
    reasons = (
        need.unmet_reason(replace(host(), compiler="any")) for x in choices for need in x.needs
    )
    return list(filter(None, reasons))


def losses_on_cpu(made, settings):
    """Eager and in one process, which computes the same as any compiler and any ranks."""
    settings = {key: x for key, x in settings.items() if key not in ("compile", "parallel")}
    if settings.get("precision") == "tf32":
        del settings["precision"]
    train = TRAIN | {"steps": made.train.steps, "batch_size": TRAIN["batch_size"] * made.ranks}
    with torch.compiler.set_stance("force_eager"):
        result = trial(train=train, **settings)
    return [*result.losses, result.val_loss]


@pytest.mark.parametrize("name", CASES)
def test_technique_on_the_device(name):
    settings = {"workload": WORKLOAD} | CASES[name]
    made = cell(train=TRAIN, **settings)
    if Trait.LEARNING_RATE_FREE in made.choices["optimizer"].traits:  # d needs time to grow
        made = made.with_train(steps=FEWER_STEPS.get(name, 16))
    if unmet := unmet_needs(made):
        pytest.skip(unmet[0])
    seen = simulated.run(made)
    result = seen.result
    assert result.status == "ok", result.reason

    expected = losses_on_cpu(made, settings)
    allowed = 2e-3 if name in ROUNDS_OTHERWISE else 1e-5
    assert [*result.losses, result.val_loss] == pytest.approx(expected, abs=allowed)

    assert result.timing.blocks
    assert seen.timed_waits.total() <= WAITS.get(name, 0), seen.timed_waits

    cap = math.ceil(1.01 * result.memory.peak_bytes)
    if seen.highest_bytes > cap:  # Otherwise the same trial under that cap has just been seen.
        capped = simulated.run(made, cap=cap).result
        assert capped.status == "ok", capped.reason
        assert capped.losses == result.losses
