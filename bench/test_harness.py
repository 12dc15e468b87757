"""What the harness itself costs: in the step time that it reports, and for each extra trial."""

import time
from itertools import islice

import pytest
import torch

from optlab.config.suite import load_suite
from optlab.launch.launcher import Listener
from optlab.launch.suite_run import run_suite
from optlab.plan.cells import expand
from optlab.schema.trial import Trial
from optlab.worker.process.host import describe_host
from optlab.worker.process.outcome import run_trial
from optlab.worker.process.recorder import TrialContext
from optlab.workloads.reference import build

BATCH, UNTIMED, STEPS, ROUNDS = 12, 5, 15, 50
MODEL = {"size": "small", "depth": 2}


def own_workload():
    return build("gpt", **MODEL)


def plain_step_seconds(device):
    """The loop that a user would write."""
    torch.manual_seed(0)
    workload = own_workload()
    model = workload.model.to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    loader = torch.utils.data.DataLoader(
        workload.train, BATCH, shuffle=True, collate_fn=workload.collate
    )
    batches = iter(loader)
    for count in (UNTIMED, STEPS - UNTIMED):
        started = time.perf_counter()
        for batch in islice(batches, count):
            workload.loss(model, [tensor.to(device) for tensor in batch]).backward()
            optimizer.step()
            optimizer.zero_grad()
        if device.type == "cuda":
            torch.cuda.synchronize()
    return (time.perf_counter() - started) / (STEPS - UNTIMED)


@pytest.mark.parametrize(
    "workload",
    [{"name": "gpt", **MODEL}, {"target": f"{__file__}:own_workload"}],
    ids=["reference", "own-code"],
)
def test_the_reported_step_time_is_a_plain_loops(ratio_in_turns, workload, capsys):
    """On a CPU, each allocation in the steps of a user's own workload is logged, at a cost."""
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    train = {"steps": STEPS, "batch_size": BATCH, "eval_samples": 1, "eval_every": 0}
    host = describe_host(device)
    [cell] = expand(load_suite({"workload": workload, "train": train}), host)

    def reported():
        return run_trial(TrialContext(Trial(cell=cell, seed=0), host, device)).timing.step_seconds

    ratio = ratio_in_turns(reported, lambda: plain_step_seconds(device), ROUNDS)
    with capsys.disabled():
        print(
            f"\nreported / plain step time: {ratio:.3f} "
            f"at {reported() * 1e3:.1f} ms a step, on {host.hardware}"
        )
    logged = "target" in workload and device.type == "cpu"
    assert 0.98 <= ratio <= (1.07 if logged else 1.02)


class Stopwatch(Listener):
    def __init__(self):
        self.finishes = []

    def finished(self, result):
        self.finishes.append((time.perf_counter(), result))


def test_an_extra_trial_costs_under_a_second_beyond_its_training(tmp_path, capsys):
    suite = {"workload": {"name": "gpt", "size": "tiny"}, "seeds": list(range(9))}
    overrides = ["train.steps=30", "train.eval_samples=64"]
    watch = Stopwatch()
    run_suite(suite, overrides, out=tmp_path, device="cpu", retry=False, listener=watch)
    (first, _), *rest = watch.finishes
    # Evaluation and the watched first steps count as cost, beyond what plain steps would take.
    training = sum(30 * result.timing.step_seconds for _, result in rest)
    extra = (rest[-1][0] - first - training) / len(rest)
    with capsys.disabled():
        print(f"\nan extra trial costs {extra:.2f} s beyond its training")
    assert extra <= 1
