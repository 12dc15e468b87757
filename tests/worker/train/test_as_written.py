"""The harness changes no dtype, mode or data that the cell did not ask it to."""

import itertools

import pytest
import torch
from support import toys
from support.trials import trial
from torch import nn
from torch.nn import functional as F
from torch.utils.data import IterableDataset, TensorDataset

import optlab
from optlab.worker.train import build

EPOCH = 1.7e9


@pytest.fixture
def run(monkeypatch):
    def run(workload, train=None, **settings):
        monkeypatch.setattr(build, "make_workload", lambda choice, seed: workload)
        result = trial({"name": "mlp", "size": "tiny"}, {"steps": 6, **(train or {})}, **settings)
        assert result.status == "ok", result.reason
        return result

    torch.manual_seed(0)
    return run


def regression(inputs=torch.float32, targets=torch.float32, offset=0.0):
    x = torch.randn(16, 4)
    return TensorDataset(x.to(inputs), x.sum(1, keepdim=True).to(targets) + offset)


@pytest.mark.parametrize("precision", ["fp32", "bf16-mixed", "bf16-true", "bf16-master"])
def test_float64_targets_buffers_and_weights_are_not_rounded(run, precision):
    model, data, seen = nn.Linear(4, 1), regression(targets=torch.float64, offset=EPOCH), set()
    model.register_buffer("start", torch.tensor(EPOCH + 0.25, dtype=torch.float64))
    model.scale = nn.Parameter(torch.ones((), dtype=torch.float64))

    def loss(model, batch):
        errors = model(batch[0]) * model.scale - (batch[1] - model.start)
        seen.add((batch[1].dtype, model.scale.dtype, model.start.item()))
        return errors.square().mean()

    result = run(optlab.Workload(model, loss, data, data), precision=precision)
    assert seen == {(torch.float64, torch.float64, EPOCH + 0.25)}
    assert result.val_loss < 20
    assert not any("cast" in note for note in result.notes)


def test_half_weights_round_the_inputs_and_not_the_targets(run):
    x, y = regression(offset=1000).tensors
    model, data = nn.Linear(4, 1), [{"y": b, "x": a} for a, b in zip(x, y, strict=True)]
    workload = optlab.Workload(model, lambda m, b: F.mse_loss(m(b["x"]), b["y"]), data, data)
    result = run(workload, {"eval_batch_size": 16}, precision="bf16-true")
    exact = (model(x.bfloat16()).double() - y).square().mean().item()
    assert result.val_loss == pytest.approx(exact, rel=1e-6)


def test_a_loss_that_takes_gradients_itself_keeps_its_float64_targets(run):
    def loss(model, batch):
        slopes = torch.func.grad(lambda x: model(x).sum())(batch[0])
        return (slopes - (batch[1] - EPOCH)).square().mean()

    data = regression(targets=torch.float64, offset=EPOCH)
    assert not any(
        "cast" in x for x in run(optlab.Workload(nn.Linear(4, 1), loss, data, data)).notes
    )


def test_half_precision_data_and_buffers_stay_so_under_fp32(run):
    model, data, seen = nn.Linear(4, 1), regression(targets=torch.float16), set()
    model.register_buffer("table", torch.ones(3, dtype=torch.bfloat16))

    def loss(model, batch):
        seen.add((batch[1].dtype, model.table.dtype))
        return toys.squared_error(model, batch)

    run(optlab.Workload(model, loss, data, data))
    assert seen == {(torch.float16, torch.bfloat16)}


@pytest.mark.parametrize(
    ("case", "named"),
    [
        ("inputs", "with batch[0] as given"),
        ("validation inputs", "with batch[0] as given"),
        ("targets of a loss that fails in backward", "with batch[1] as given"),
        ("buffer", "with mean as given"),
        ("model", "built in float64"),
    ],
)
def test_float64_that_cannot_run_is_cast_with_a_note(run, case, named):
    def dtype(*cases):
        return torch.float64 if case.startswith(cases) else torch.float32

    model = nn.Linear(4, 1, dtype=dtype("model"))
    model.register_buffer("mean", torch.zeros(4, dtype=dtype("buffer")))
    train = regression(dtype("inputs"), dtype("targets"))
    val = regression(dtype("inputs", "validation"))
    workload = optlab.Workload(model, lambda m, b: F.huber_loss(m(b[0] - m.mean), b[1]), train, val)
    [note] = run(workload).notes
    assert named in note


@pytest.mark.parametrize(
    "axes",
    [
        {},
        {"optimizer": "schedulefree-adamw"},
        {"checkpointing": {"name": "recompute", "blocks": ["0"]}},
    ],
)
def test_frozen_layers_stay_in_eval_mode(run, axes):
    frozen, live, modes = nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4), set()
    frozen.running_mean.fill_(3)
    first = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4), frozen)
    model = nn.Sequential(first, live, nn.Linear(4, 1))

    def loss(model, batch):
        modes.add((live.training, frozen.training, frozen.running_mean[0].item()))
        return toys.squared_error(model, batch)

    run(optlab.Workload(model, loss, regression(), regression()), **axes)
    assert modes == {(True, False, 3), (False, False, 3)}
    assert live.num_batches_tracked == 6


def test_a_model_that_freezes_layers_in_its_own_train_method_does_so(run):
    class Net(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)[1].eval()
            return self

    model = Net(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
    run(optlab.Workload(model, toys.squared_error, regression(), regression()))
    assert model[1].num_batches_tracked == 0


def test_a_whole_model_in_eval_mode_is_left_so_with_a_note(run):
    model = nn.Linear(4, 1).eval()
    result = run(optlab.Workload(model, toys.squared_error, regression(), regression()))
    assert not model.training
    assert "model.train()" in result.notes[0]


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        yield from self.samples


class Dealt:
    """Has a length, and takes its samples from an iterator all the same."""

    def __init__(self, samples):
        self.samples = samples

    def __len__(self):
        return 100

    def __getitem__(self, index):
        return next(self.samples)


def numbered():
    return (torch.tensor([float(number)]) for number in itertools.count())


def recording(train, val):
    """A workload, and the samples of its steps and of its evaluations."""
    stepped, evaluated = [], []

    def loss(model, batch):
        numbers, value = batch.flatten().tolist(), (model(batch.mul_(0.01)) - 1).square().mean()
        if value.requires_grad:
            value.register_hook(lambda grad: stepped.extend(numbers))
        elif not model.training:
            evaluated.extend(numbers)
        return value

    model = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 1))
    return optlab.Workload(nn.Sequential(model), loss, train, val), stepped, evaluated


@pytest.mark.parametrize(
    ("dataset", "axes"),
    [
        (Stream, {}),
        (Dealt, {}),
        (Stream, {"optimizer": "schedulefree-adamw"}),
        (Stream, {"checkpointing": {"name": "recompute", "blocks": ["0"]}}),
    ],
)
def test_training_gets_every_sample_of_a_one_shot_iterator(run, dataset, axes):
    workload, stepped, evaluated = recording(dataset(numbered()), Stream(numbered()))
    run(workload, {"eval_samples": 6, "eval_every": 3}, **axes)
    assert stepped == list(range(24))
    assert evaluated == list(range(6)) * 3


def test_a_stream_of_random_numbers_repeats_none(run):
    drawn = (torch.rand(1) for _ in itertools.count())
    workload, stepped, _ = recording(Stream(drawn), Stream(list(itertools.islice(numbered(), 4))))
    torch.manual_seed(1)
    run(workload)
    torch.manual_seed(1)
    assert stepped == [torch.rand(1).item() for _ in range(24)]
