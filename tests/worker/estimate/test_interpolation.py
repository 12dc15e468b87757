"""Steps that are worked out from two others, beside steps that are traced."""

from dataclasses import replace

import pytest
from support.estimates import SHORT, target
from support.trials import cell
from torch.nn import functional as F

from optlab.worker.estimate.stand_ins import as_traced
from optlab.worker.estimate.timeline import interpolated
from optlab.worker.estimate.trace import Trace
from optlab.workloads.reference import build


def contrastive():
    """Its scores grow with the square of the batch."""

    def loss(model, batch):
        features = model(batch[0])
        return F.softmax(features @ features.T, 1).diagonal().mean()

    return replace(build("mlp", size="tiny"), loss=loss)


def steps(workload, *sizes, **axes):
    trace = Trace(as_traced(cell(workload, SHORT, **axes)), target("cuda"))
    with trace.built():
        trace.step(2)
        return [trace.step(size) for size in sizes]


@pytest.mark.parametrize(
    "axes", [{}, {"precision": "bf16-mixed", "checkpointing": "recompute"}], ids=str
)
def test_an_interpolated_step_equals_a_traced_one(axes):
    small, large, traced = steps({"name": "llama", "size": "tiny"}, 2, 9, 5, **axes)
    found = interpolated({2: small, 9: large}, 5)
    assert found.levels() == traced.levels()
    assert found.peaks() == traced.peaks()


def test_a_step_that_is_not_linear_in_the_batch_is_not_interpolated():
    small, large = steps({"target": f"{__file__}:contrastive"}, 2, 8)
    assert interpolated({2: small, 8: large}, 5) is None
