"""Calling the `optlab` command in this process."""

import contextlib
import io
import sys
from unittest import mock

from optlab.cli import main


def optlab(*arguments):
    """The exit status, standard output and standard error."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    status = 0
    with (
        mock.patch.object(sys, "argv", ["optlab", *map(str, arguments)]),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
    return status, out.buffer.getvalue().decode(), err.buffer.getvalue().decode()
