"""Runs a command, and then prints the most bytes that any one of its processes held.

A process's peak starts at its parent's size, so this small one stands between it and pytest.
"""

import resource
import subprocess
import sys

MEASURED = [sys.executable, "-P", __file__]

if __name__ == "__main__":
    subprocess.run(sys.argv[1:], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print("", peak * (1 if sys.platform == "darwin" else 1024))
