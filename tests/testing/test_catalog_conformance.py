"""The conformance suite over every optimizer in the catalog, as `create` builds it."""

from functools import partial

import pytest
import torch

from optlab import catalog
from optlab.catalog.technique import TensorShape
from optlab.catalog.traits import Trait
from optlab.optim import create
from optlab.optim.per_parameter import sums_over_parameters
from optlab.testing import Capabilities, check_optimizer
from optlab.worker.process.host import describe_host

ENTRIES = [
    entry
    for entry in catalog.techniques("optimizer").values()
    if Trait.COMPILES_ITSELF not in entry.traits
]
OVERFLOWING = {"adafactor", "adam-8bit", "adamw-8bit", "adagrad-8bit", "paged-adamw-8bit"}
OVERFLOWING |= {"soap", "kron", "normuon", "prodigy-schedulefree"}


@pytest.fixture(scope="module")
def host():
    return describe_host(torch.device("cpu"))


@pytest.fixture(params=ENTRIES, ids=lambda entry: entry.name)
def entry(request, host):
    for need in request.param.needs:
        if reason := need.unmet_reason(host):
            pytest.skip(reason)
    return request.param


def closed_form(entry):
    matrix = torch.nn.Parameter(torch.ones(256, 256))
    (group,) = create(entry.name, [{"params": [matrix]}]).param_groups
    tensor = TensorShape((256, 256), 4, entry.with_defaults({}) | dict(entry.fixed) | group)
    return entry.state_bytes(tensor) / tensor.numel if entry.state_bytes else None


def capabilities(entry):
    """Ours claim all that their rule allows. The libraries' limits follow from how they work."""
    ours = entry.factory.startswith("optlab.")
    one_step_size = Trait.ALL_GRADIENTS_FIRST in entry.traits and not ours
    return Capabilities.like_adamw(
        # D-Adaptation divides by a sum over all gradients, and some of its rules read one lr.
        parameter_groups=not one_step_size,
        no_gradients=not one_step_size,
        # torch 2.11's Adagrad makes its state in its constructor alone.
        add_param_group=entry.name != "adagrad" or torch.__version__ >= "2.13",
        # torch's Adafactor divides by the number of values.
        empty_tensors=ours or Trait.NEEDS_MATRICES not in entry.traits,
        # torch's fused kernel walks a strided tensor's memory as if it were dense.
        non_contiguous=not entry.fixed.get("fused"),
        # These square the gradient, and then divide one infinity by another.
        huge_gradient=entry.name not in OVERFLOWING,
        # schedulefree's train() leaves empty state, so torch creates none to load into.
        distributed_checkpoint=not entry.factory.startswith("schedulefree")
        and entry.name != "dadapt-sgd",
        # It computes the weights from their first values.
        replaced_data=entry.name != "dadapt-adagrad",
        compiled_step=ours,
        stale_state=ours,
        freed_storage=ours,
        rare_gradients=entry.name in ("adamw", "compact-adamw", "compact-lion", "compact-sgd"),
        bytes_per_parameter=closed_form(entry),
        invalid_options={"lr": -1.0, "weight_decay": float("nan"), "no_such_option": 1},
    )


def test_optimizer_conforms(entry):
    assert "resume" in check_optimizer(partial(create, entry.name), capabilities(entry))


def test_the_wrappers_refuse_the_same_optimizers_as_the_plan(entry):
    optimizer = create(entry.name, [{"params": [torch.nn.Parameter(torch.ones(8, 8))]}])
    assert sums_over_parameters(optimizer) == (Trait.ALL_GRADIENTS_FIRST in entry.traits)
