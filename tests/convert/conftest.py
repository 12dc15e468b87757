import json
from types import SimpleNamespace

import pytest

from optlab.convert import convert_file


@pytest.fixture
def convert(tmp_path):
    """Convert a mapping or a command line, and give the suite's parts by name."""

    def run(config, kind=None):
        path = tmp_path / ("run.sh" if isinstance(config, str) else "config.json")
        path.write_text(config if isinstance(config, str) else json.dumps(config, indent=1))
        done = convert_file(path, kind)
        assert not [note for note in done.notes if "cannot run" in note]
        matrix = done.suite["matrix"]
        return SimpleNamespace(
            kind=done.kind,
            workload=done.suite["workload"],
            train=done.suite["train"],
            axes={k: {"name": x} if isinstance(x, str) else x for k, [x] in matrix.items()},
            left={each.key: each.why for each in done.left_out},
            warnings=" ".join(done.warnings),
            notes=" ".join(done.notes),
        )

    return run
