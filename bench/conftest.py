import compileall
import statistics
from pathlib import Path

import pytest

import optlab


@pytest.fixture(scope="session", autouse=True)
def bytecode():
    """An installed package has it. A checkout under PYTHONDONTWRITEBYTECODE would not."""
    compileall.compile_dir(Path(optlab.__file__).parent, quiet=1)


@pytest.fixture
def ratio_in_turns():
    """Compares two functions that return their seconds, on a machine whose speed drifts.

    Each round calls both, and they take turns to go first. The result is the median of the rounds'
    ratios, after one round that warms them up.
    """

    def compare(ours, theirs, rounds):
        ratios = []
        for number in range(1 + rounds):
            seconds = {each: each() for each in ((ours, theirs) if number % 2 else (theirs, ours))}
            ratios.append(seconds[ours] / seconds[theirs])
        return statistics.median(ratios[1:])

    return compare


def pytest_addoption(pluginmanager):
    # pytest_plugins would be an error here whenever pytest starts from the folder above.
    pluginmanager.import_plugin("optlab.testing")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
