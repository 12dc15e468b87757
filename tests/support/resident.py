"""Runs a command, and then prints its CPU seconds and the most bytes that any one process held.

A process's peak starts at its parent's size, so this small one stands between it and pytest.
"""

import resource
import subprocess
import sys

MEASURED = [sys.executable, "-P", __file__]

if __name__ == "__main__":
    status = subprocess.call(sys.argv[1:])
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print("", usage.ru_utime + usage.ru_stime, peak)
    sys.exit(status)
