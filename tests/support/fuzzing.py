"""A seeded fuzzer that damages real samples, since random text seldom gets past a parser."""

import copy
import random
import re

import pytest

from optlab.errors import InputError

WORDS = [
    *("0", "1", "-1", "0.5", "1e-3", "1e308", "1e999", "9" * 30, "0,5", "1_0", "0x10", ".nan", "²"),
    *("", "~", "no", "On", "auto", "None", "é 模", "~nobody/x", "../x", "x" * 300, "a:b", "a.py:b"),
    *("[]", "{}", "[1]", "[[]]", "{a: 1}", "&a", "*a", "<<:", "!!int", "!!float", "? ", "|", ">-"),
    *("\n", "\n  ", "\n- ", "\t", "\xa0", "\0", "\x1b[2J", "\\", '"', "'", '"\\ud800"', '"\\0"'),
    *("$A", "${A:-1}", "$(", "--", "=", ",", ": ", "#", "%YAML 1.1\n---\n", "---", "[", "}"),
]
VALUES = [
    *(None, True, False, 0, 1, 2, 3, -1, 0.5, 1e-300, 1e308, 10**30, 2**61 - 1, float("nan")),
    *("", "auto", "no", "on", "0.1", "0,1", "x", "*", "(", "a=1", "a:b", "~nobody/x", "\0", "é"),
    *("x" * 300, [], [0], [None], ["x", 1], [[1]], [{}], {}, {"name": "x"}, {"0": {}}),
]


def rounds(quick, long):
    """Runs a test briefly by default, and at length, on other seeds, among the slow tests."""
    at_length = pytest.param(range(quick, quick + long), marks=pytest.mark.slow, id="long")
    return pytest.mark.parametrize("seeds", [pytest.param(range(quick), id="quick"), at_length])


def fuzz(seeds, make, read):
    """Whatever `make` gives must be read, or refused with an InputError. Returns the messages."""
    refusals = []
    for seed in seeds:
        sample = make(random.Random(seed))
        try:
            read(sample)
        except InputError as error:
            refusals.append(str(error))
        except Exception as error:
            error.add_note(f"seed {seed}: {sample!r:.3000}")
            raise
    assert 0 < len(refusals) < len(seeds), "the fuzzer must reach both outcomes"
    return refusals


def retyped(text, rng):
    """The text with a word or two replaced, added, dropped or moved."""
    parts = re.findall(r"[\w.+-]+|\s+|.", text, re.DOTALL)
    for _ in range(rng.randint(1, 2)):
        place = rng.randrange(len(parts))
        word = rng.choice(WORDS if rng.random() < 0.7 else parts)
        parts[place] = rng.choice([word, word, word + parts[place], ""])
    return "".join(parts)


def edited(value, rng, names=()):
    """A copy of a mapping with a few values replaced or dropped, or with one of `names` added."""
    value = copy.deepcopy(value)
    for _ in range(rng.randint(1, 3)):
        slots = list(_slots(value))
        holder, key = rng.choice(slots)
        new = copy.deepcopy(rng.choice(VALUES))
        if names and isinstance(holder, dict) and rng.random() < 0.4:
            holder[rng.choice(names)] = new
        elif rng.random() < 0.15 and len(slots) > 1 and holder is not value:
            del holder[key]
        else:
            holder[key] = new
    return value


def corrupted(raw, rng):
    """The bytes cut short, or with a few changed, most often in the header."""
    raw = bytearray(raw)
    if rng.random() < 0.2:
        return bytes(raw[: rng.randrange(len(raw))])
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(min(len(raw), rng.choice([128, 1024, len(raw)])))
        raw[-place if rng.random() < 0.2 else place] = rng.choice([0, 255, *b"(9-'", *raw[:99]])
    return bytes(raw)


def _slots(value):
    for key in value if isinstance(value, dict) else range(len(value)):
        yield value, key
        if isinstance(value[key], dict | list):
            yield from _slots(value[key])
