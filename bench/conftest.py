import compileall
from pathlib import Path

import pytest

import optlab


@pytest.fixture(scope="session", autouse=True)
def bytecode():
    """An installed package has it. A checkout under PYTHONDONTWRITEBYTECODE would not."""
    compileall.compile_dir(Path(optlab.__file__).parent, quiet=1)


def pytest_addoption(pluginmanager):
    # pytest_plugins would be an error here whenever pytest starts from the folder above.
    pluginmanager.import_plugin("optlab.testing")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")
