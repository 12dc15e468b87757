import math

import pytest
import torch

from optlab.worker.meters import distance
from optlab.worker.meters.distance import relative_error

INF = math.inf


@pytest.mark.parametrize(
    ("found", "reference", "expected"),
    [
        ([3.0, 4.5], [3.0, 4.0], 0.1),
        ([3.0, 4.5, -1e4], [3.0, 4.0, -INF], 0.1),
        ([3, 5], [3, 4], 0.2),
        ([3e30, 4.5e30], [3e30, 4e30], 0.1),
        ([0.0, 0.0], [0.0, 0.0], 0),
        ([3.0, math.nan], [3.0, 4.0], INF),
        ([[3.0, 4.0]], [3.0, 4.0], INF),
    ],
)
def test_worked_values(monkeypatch, found, reference, expected):
    monkeypatch.setattr(distance, "_CHUNK", 1)
    assert relative_error(torch.tensor(found), torch.tensor(reference)) == pytest.approx(expected)
