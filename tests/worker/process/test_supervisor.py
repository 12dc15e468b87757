import json
import signal
import subprocess
import sys

import pytest

# In a process of its own, since a supervisor ends every descendant of the process that it is in.
SLOW_TO_START = """
import json, multiprocessing, os, signal, time
from optlab.worker.process.supervisor import Supervisor

setsid = os.setsid
os.setsid = lambda: (time.sleep(0.5), setsid())
signal.signal(signal.SIGTERM, lambda *_: None)
context = multiprocessing.get_context("fork")
commands, sender = context.Pipe(duplex=False)
sender.send_bytes(b"stop")
job = {"target": "builtins:vars", "payload": {}}
print(json.dumps(Supervisor(context, job, (commands, sender), lambda event: None).run()))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="jobs are forked on Linux alone")
def test_a_stop_right_after_the_fork_is_not_lost():
    ended = json.loads(subprocess.check_output([sys.executable, "-c", SLOW_TO_START]))
    assert ended["ranks"] == [{"rank": 0, "exit_code": -signal.SIGTERM}]
