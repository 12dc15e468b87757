"""System programs that some tests need."""

import os
import shutil

import pytest


def require_program(*names):
    """The path of the first of these programs on PATH. Skips without one, and fails under CI."""
    for name in names:
        if path := shutil.which(name):
            return path
    return not_installed(names[0])


def not_installed(name):
    message = f"{name} is not installed"
    if os.environ.get("CI"):
        pytest.fail(message)
    pytest.skip(message)
