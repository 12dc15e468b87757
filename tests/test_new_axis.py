"""An axis is one row of the table and one treatment. This adds one to a copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import optlab

RELEASED = Path(__file__).parent / "fixtures" / "format-1" / "results"
ROW = """
    Axis(
        "weights",
        (
            Technique(axis="weights", name="kept", summary="As initialised"),
            Technique(axis="weights", name="halved", summary="Halved", target="halving:Halve"),
            Technique(axis="weights", name="forgotten", summary="It has no treatment"),
        ),
        Stage.LAYERS,
    ),
"""
TREATMENT = """
from optlab.techniques.base import Treatment

class Halve(Treatment):
    def apply(self):
        for param in self.run.model.parameters():
            param.data /= 2
"""
SCRIPT = """
import json, sys
import optlab
from optlab.analysis.comparison import read_comparison
from optlab.analysis.snippet import snippet

suite = {"workload": "mlp", "train": {"steps": 6}}
rows = optlab.run(suite | {"matrix": {"weights": ["kept", "halved", "forgotten"]}}, "out")
released = read_comparison([sys.argv[1]], print)
found = {
    "rows": rows.to_dict("records"),
    "released": released.rows,
    "code": snippet(released.entries[0].cell),
}
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    root = tmp_path_factory.mktemp("package")
    shutil.copytree(Path(optlab.__file__).parent, root / "optlab")
    table = root / "optlab" / "catalog" / "axes.py"
    table.write_text(table.read_text("utf-8").replace("_ROWS = (\n", "_ROWS = (" + ROW), "utf-8")
    (root / "halving.py").write_text(TREATMENT)
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, RELEASED],
        cwd=root,
        env=os.environ | {"PYTHONPATH": str(root)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_its_values_are_applied_and_named_in_rows(found):
    kept, halved, _ = found["rows"]
    assert [(row["weights"], row["status"]) for row in (kept, halved)] == [
        *(("kept", "ok"), ("halved", "ok"))
    ]
    assert halved["val_loss"] != kept["val_loss"]


def test_a_value_that_nothing_applied_is_not_ok(found):
    assert found["rows"][2]["status"] == "inactive"
    assert "forgotten: expected it to be applied" in found["rows"][2]["reason"]


def test_released_results_keep_their_ids_and_their_code(found):
    stored = [json.loads(path.read_bytes()) for path in (RELEASED / "runs").iterdir()]
    tuned = {cell for run in stored for tuning in run["tunings"] for cell in tuning["cells"]}
    assert tuned
    assert tuned <= {row["cell"] for row in found["released"]}
    assert {row["weights"] for row in found["released"]} == {"kept"}
    assert "class Trainer" in found["code"]
