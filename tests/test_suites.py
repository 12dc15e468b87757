"""The built-in suites load, plan and run."""

import dataclasses
import json

import pytest
import torch
from support.command import optlab
from support.compiling import clean_compiler
from support.pairs import compiles_kernels
from support.trials import host

from optlab import catalog
from optlab.catalog.traits import Trait
from optlab.config.suite import load_suite
from optlab.errors import InputError
from optlab.plan.cells import expand
from optlab.plan.rules import judge
from optlab.schema.trial import Trial
from optlab.worker.process.outcome import run_trial
from optlab.worker.process.recorder import TrialContext

TOPICS = ("optimizers", "precision", "compile", "memory", "fine-tuning", "inference", "everything")
NAMES = (*TOPICS, *(f"{topic}-gpu" for topic in TOPICS), "gpu-smoke")
EXTRAS = ("peft", "transformers", "torchao", "transformer-engine", "torch-tensorrt", "deepspeed")
NEED_COMPANY = {"tensorrt", "nf4", "bnb-embedding"}
FEW_STEPS = ["train.steps=12", "train.batch_size=2", "train.eval_samples=2", "train.eval_every=0"]


def h100(*packages):
    installed = {name: version for name, version in host().packages.items() if name not in EXTRAS}
    return dataclasses.replace(
        host(),
        device="cuda",
        device_count=2,
        capability=(9, 0),
        packages=installed | dict.fromkeys(("triton", *packages), "1"),
    )


def offline(name, overrides=()):
    """The suite, with a model that needs no download in place of a pretrained one."""
    swap = ["workload=gpt", "workload.size=tiny"] if name.startswith("fine-tuning") else []
    return load_suite(name, [*swap, *overrides])


def values_of(cell):
    return {choice.name for choice in cell.choices.values()}


@pytest.mark.parametrize("name", NAMES)
def test_with_a_gpu_and_the_extras_every_cell_is_runnable(name):
    suite, machine = offline(name), h100(*EXTRAS, "flashoptim")
    assert suite.description
    for cell in expand(suite, machine):
        alone = name.startswith("everything") and values_of(cell) & NEED_COMPANY
        found = judge(cell, machine)
        assert found.status == ("invalid" if alone else "runnable"), found.reason


@pytest.mark.parametrize("name", ["fine-tuning", "fine-tuning-gpu"])
def test_the_pretrained_models_exist(name):
    pytest.importorskip("transformers")
    try:
        suite = load_suite(name)
    except InputError as error:
        if "workload" not in str(error):
            raise
        pytest.skip(f"the model cannot be had: {error}")
    assert {judge(cell, host()).status for cell in expand(suite, host())} <= {
        "runnable",
        "unavailable",
    }


def test_everything_leaves_nothing_out():
    for name in ("everything", "everything-gpu"):
        axes = load_suite(name).axes
        listed = {(axis, choice.name) for axis in axes for choice in axes[axis]}
        missing = {n for a in catalog.AXES for n in catalog.techniques(a) if (a, n) not in listed}
        peers = {"torchao-adamw-8bit", "torchao-adamw-4bit", "flash-adamw"}
        assert missing == (set() if name.endswith("gpu") else peers)


def test_gpu_smoke_touches_every_family_without_extras():
    suite, machine = load_suite("gpu-smoke"), h100()
    cells = expand(suite, machine)
    runnable = [cell for cell in cells if judge(cell, machine).status == "runnable"]
    touched = set().union(*map(values_of, runnable))
    wanted = {"compact-adamw", "galore-adamw", "paged-adamw-8bit", "cudagraphs", "inductor"}
    assert wanted | {"tf32", "fp16-mixed", "offload", "in-backward"} <= touched
    assert set().union(*map(values_of, cells)) - touched == {"fp8-te", "fp8-ao", "lora"}
    assert (len(cells), suite.seeds) == (29, [0])  # what its estimate of time rests on


def run_cells(name, device, overrides, folder, wanted):
    """Why cells were not ok, by label."""
    reasons, machine = {}, host(device)
    for cell in filter(wanted, expand(offline(name, overrides), machine)):
        if judge(cell, machine).status == "runnable":
            with clean_compiler():
                trial = Trial(cell=cell, seed=0)
                context = TrialContext(trial, machine, torch.device(device), scratch=folder)
                reasons[cell.label] = run_trial(context).reason
    assert reasons
    return {label: reason for label, reason in reasons.items() if reason}


def in_this_process(cell):
    return not compiles_kernels(cell) and Trait.DISTRIBUTED not in cell.choices["parallel"].traits


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n == "everything")) for n in TOPICS]
)
def test_a_few_steps_of_each_cpu_suite_are_ok(name, tmp_path):
    reasons = run_cells(name, "cpu", [*FEW_STEPS, "workload.depth=1"], tmp_path, in_this_process)
    assert set(reasons) <= {"dadapt-adagrad"}, reasons  # its d needs more steps to grow


@pytest.mark.gpu
@pytest.mark.slow
def test_gpu_smoke_is_ok(tmp_path):
    assert optlab("run", "gpu-smoke", "--out", tmp_path)[0] == 0
    rows = json.loads(optlab("report", tmp_path, "--format", "json")[1])
    assert [row["reason"] for row in rows if row["status"] not in ("ok", "unavailable")] == []
