"""Errors that reach the user as a message, with no traceback."""

import difflib
from collections.abc import Iterable

ABANDONED = 113
"""The exit status of a rank that stopped because another rank failed."""


class InputError(ValueError):
    """Bad input. The message names the file, the key and the cause."""


class InvalidError(Exception):
    """A cell cannot run as labelled on any machine; the message says why."""


class UnavailableError(Exception):
    """A cell cannot run on this machine; the message gives the remedy."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A "Did you mean" hint for a misspelled word, or else the list of valid choices."""
    names = list(known)
    close = difflib.get_close_matches(word.lower(), names, n=1)
    if close:
        return f"Did you mean '{close[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "It takes none."
