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
        ({"train": iter([1])}, "train must be a dataset or a DataLoader, not list_iterator"),
        ({"train": DataLoader([1], batch_size=None)}, "train has batch_size=None"),
        ({"val": DataLoader([1], collate_fn=list), "collate": tuple}, "val has a collate_fn"),
        ({"val": type("Own", (DataLoader,), {"__iter__": None})([1])}, "own __iter__"),
        ({"val": DataLoader([])}, "val is empty"),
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
