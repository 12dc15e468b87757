import pytest

from optlab.launch.workers import Workers


@pytest.fixture(scope="module")
def workers():
    with Workers() as started:
        yield started


@pytest.fixture(scope="module")
def host(workers):
    return workers.host("cpu")
