import pytest
from torch import nn
from torch.utils.data import DataLoader

from optlab import Workload

MODEL = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
FIELDS = {"model": MODEL, "loss": lambda model, batch: model(batch), "train": [1], "val": [2]}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"model": nn.Linear}, "model must be an nn.Module"),
        ({"train": DataLoader([1])}, r"train must be a dataset.*\.dataset"),
        ({"val": []}, "val is empty"),
        ({"metrics": {"accuracy": max}}, "metrics must be a function, not dict"),
    ],
)
def test_a_wrong_field_is_named(fields, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Workload(**FIELDS | fields)


def test_blocks_from_a_generator_can_be_read_twice():
    blocks = Workload(**FIELDS, blocks=MODEL.children()).blocks
    assert list(blocks) == list(blocks) == [MODEL[0], MODEL[1]]
