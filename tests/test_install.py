"""The quickstart in a new environment with no extras, outside the checkout. It installs HEAD."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support.programs import require_program

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_quickstart_runs_after_installing(tmp_path, source):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    environment |= {"OPTLAB_CACHE": str(tmp_path / "cache")}

    def run(*words):
        done = subprocess.run(words, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    require_program("git")
    run(sys.executable, "-m", "venv", "new")
    pip, optlab = (tmp_path / "new" / "bin" / name for name in ("pip", "optlab"))
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(pip, "wheel", "--no-deps", requirement)
        [requirement] = tmp_path.glob("*.whl")
    run(pip, "install", f"torch=={version('torch').partition('+')[0]}", requirement)

    [package] = tmp_path.glob("new/lib/*/site-packages/optlab")
    assert (package / "py.typed").exists()
    assert list(package.glob("optim/fused/cpu/*.so"))
    assert "compact-adamw" in run(optlab, "run")
    assert (tmp_path / "results" / "quickstart" / "report.html").exists()
    rows = json.loads(run(optlab, "report", "results/quickstart", "--format", "json"))
    assert [row["status"] for row in rows] == ["ok"] * 8
