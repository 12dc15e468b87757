import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["two_ranks.py", "two_muon_ranks.py"])
def test_ddp_and_fsdp2_on_two_ranks(name, tmp_path):
    """Replicas stay equal, d agrees, and sharded state survives torch.distributed.checkpoint."""
    script = Path(__file__).with_name(name)
    paths = [str(script.parents[2]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    logs = [tmp_path / f"{rank}.log" for rank in range(2)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as file:
                command = [sys.executable, script, str(rank), tmp_path]
                ranks.append(subprocess.Popen(command, env=environment, stdout=file, stderr=file))
        statuses = [process.wait(300) for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    output = [log.read_text()[-3000:] for log in logs]
    assert statuses == [0, 0], "\n".join(output)
    assert all("both ranks agree" in text for text in output)
