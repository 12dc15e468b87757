import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# Under nohup or in a shell's background these are ignored, and the commands that tests start and
# then signal would inherit that. A handler is not inherited.
for number in (signal.SIGINT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def shakespeare():
    """Tiny Shakespeare, from the folder that OPTLAB_DATA names."""
    folder = os.environ.get("OPTLAB_DATA")
    if not folder or not (Path(folder) / "tinyshakespeare.txt").is_file():
        pytest.skip("set OPTLAB_DATA to a folder that holds tinyshakespeare.txt")
    return Path(folder) / "tinyshakespeare.txt"
