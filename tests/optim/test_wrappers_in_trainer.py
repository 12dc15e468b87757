"""transformers.Trainer calls loss.backward() and model.zero_grad() itself."""

from functools import partial

import pytest
import torch
from schedulefree import AdamWScheduleFree
from support.wrapped import WRAPPERS, assert_same, mlp

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:These gradients did not come")

# SGD, because Adam would hide a wrong scale.
sgd = partial(torch.optim.SGD, lr=0.1, momentum=0.5)


class Regression(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.net = mlp(dtype)

    def forward(self, x, labels):
        return {"loss": (self.net(x.to(self.net[0].weight.dtype)) - labels).square().mean()}


def trainer(folder, dtype, wrap, make=sgd, **arguments):
    model = Regression(dtype)
    inputs = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))
    data = [{"x": x, "labels": x[:4]} for x in inputs]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=8,
        save_steps=4,
        logging_steps=1,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **arguments,
    )
    optimizers = wrap(model.parameters(), make), None
    return transformers.Trainer(
        model, arguments, train_dataset=data, eval_dataset=data, optimizers=optimizers
    )


def losses(run):
    run.train()
    return [entry["loss"] for entry in run.state.log_history if "loss" in entry]


@pytest.mark.parametrize("name", WRAPPERS)
def test_it_follows_fp32_and_resumes_exactly(tmp_path, name):
    dtype, wrap = WRAPPERS[name]
    arguments = {"max_grad_norm": 0}
    if name != "in-backward":
        arguments = {"max_grad_norm": 1.0, "gradient_accumulation_steps": 2}
    plain = trainer(tmp_path / "plain", torch.float32, lambda p, make: make(p), **arguments)
    wrapped = trainer(tmp_path / "wrapped", dtype, wrap, **arguments)
    expected = losses(plain)
    assert expected[-1] < 0.7 * expected[0]
    assert losses(wrapped) == pytest.approx(expected, rel=0.02)

    resumed = trainer(tmp_path / "resumed", dtype, wrap, **arguments)
    resumed.train(resume_from_checkpoint=str(tmp_path / "wrapped" / "checkpoint-4"))
    assert_same(resumed.model.parameters(), wrapped.model.parameters())


def test_it_evaluates_schedule_free_at_the_averaged_weights(tmp_path):
    make, results = partial(AdamWScheduleFree, lr=0.05), []
    for dtype, wrap in (torch.float32, lambda p, make: make(p)), WRAPPERS["fp16-master"]:
        run = trainer(tmp_path, dtype, wrap, make, lr_scheduler_type="constant")
        run.train()
        results.append(run.evaluate()["eval_loss"])
    assert results[1] == pytest.approx(results[0], rel=0.005)


def test_in_backward_refuses_its_accumulation(tmp_path):
    run = trainer(tmp_path, *WRAPPERS["in-backward"], gradient_accumulation_steps=2)
    with pytest.raises(RuntimeError, match="cannot accumulate"):
        run.train()
