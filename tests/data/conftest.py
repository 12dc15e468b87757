import pytest

from optlab import catalog
from optlab.targets import load_target


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("OPTLAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def locate(tmp_path):
    """Locates a workload's inputs as a suite in tmp_path would."""

    def run(name="gpt", **options):
        entry = catalog.find("workload", name)
        options = entry.with_defaults({"size": "tiny", **options})
        return load_target(entry.locate)(options, tmp_path)

    return run
