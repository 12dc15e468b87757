"""Installs in a new environment, outside the checkout. Those through pip install HEAD."""

import json
import os
import subprocess
import sys
import sysconfig
import venv
from importlib.metadata import distribution, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from support.programs import require_program

from optlab import catalog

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
    assert [row["status"] for row in rows] == ["ok"] * 4


def link_with_requirements(name, packages):
    installed = distribution(name)
    for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
        if not (packages / top).exists():
            (packages / top).symlink_to(installed.locate_file(top))
    for required in map(Requirement, installed.requires or ()):
        if not required.marker or required.marker.evaluate({"extra": ""}):
            link_with_requirements(required.name, packages)


@pytest.mark.parametrize("source", ["checkout", pytest.param("pip", marks=pytest.mark.slow)])
def test_optim_and_nn_work_with_torch_alone_or_name_the_library_they_need(tmp_path, source):
    venv.create(bare := tmp_path / "bare", symlinks=True)
    python = bare / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": bare}))
    link_with_requirements("torch", packages)
    if source == "pip":
        require_program("git")
        pip = [sys.executable, "-m", "pip", "--python", python]
        subprocess.run([*pip, "install", "--no-deps", f"git+{ROOT.as_uri()}"], check=True)
    else:
        (packages / "optlab").symlink_to(ROOT / "optlab")

    script = ROOT / "tests" / "support" / "torch_alone.py"
    done = subprocess.run([python, "-I", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found.pop("numpy") is False

    needs = dict.fromkeys(["int8", "nf4", "bnb-embedding", "GaLoreAdamW8bit"], "bitsandbytes")
    needs |= {"add_lora": "peft", "convert_fp8": "torchao", "convert_int8_matmuls": "torchao"}
    for name, entry in catalog.techniques("optimizer").items():
        all_needs = entry.needs_with(entry.with_defaults({}))
        if libraries := [need.package for need in all_needs if need.package]:
            needs[name] = libraries[0]
    assert {name for name, outcome in found.items() if outcome is not True} == needs.keys()
    for name, library in needs.items():
        assert library in found[name], name
