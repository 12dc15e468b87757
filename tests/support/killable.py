"""A workload, and the `optlab` command, that tell a test of each phase and wait for its word."""

import os
import subprocess
from contextlib import suppress
from multiprocessing.connection import Client
from unittest import mock


def reach(phase, detail=None):
    if address := os.environ.get("KILLER_ADDRESS"):
        with suppress(OSError, EOFError), Client(address) as killer:
            killer.send((phase, os.getpid(), detail))
            killer.recv()


def reaching_at_fsync(phase, detail=None):
    """The file is then written under its temporary name, and not yet in place."""
    fsync = os.fsync
    return mock.patch.object(os, "fsync", lambda fd: (reach(phase, detail), fsync(fd)))


def make():
    from support import toys

    reach("build", subprocess.Popen(["sleep", "600"]).pid)
    reaching_at_fsync("checkpoint").start()
    made = toys.regression(dropout=0.2, batch_norm=True)

    def loss(model, batch):
        reach("step" if model.training else "evaluation")
        return made.loss(model, batch)

    return toys.optlab.Workload(made.model, loss, made.train, made.val)


def command():
    from optlab.cli import main
    from optlab.store import ResultFolder

    write, write_result = ResultFolder.write, ResultFolder.write_result

    def watched_write(self, path, text):
        phase = "report" if path.suffix == ".html" else "run record"
        with reaching_at_fsync(phase):
            write(self, path, text)

    def watched_write_result(self, result):
        with reaching_at_fsync("result", not result.stopped_from_outside and result.trial.id):
            write_result(self, result)

    ResultFolder.write, ResultFolder.write_result = watched_write, watched_write_result
    reach("start-up")
    main()


if __name__ == "__main__":
    command()
else:
    reach("import")
