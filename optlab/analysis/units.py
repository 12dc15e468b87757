"""Quantities as people write and read them."""

import math
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from optlab.catalog.option import has_decimal_comma, read_float
from optlab.errors import InputError
from optlab.schema.settings import Effect, read_effect

_SIZE = re.compile(r"(.*?)(?:([kmgt])(i?)b?|b|bytes)?", re.IGNORECASE | re.DOTALL | re.ASCII)
_EVERY_NAME = ContextVar("every_name", default=False)


def read_amount(text: str, option: str, minimum: float | None = 0) -> float:
    try:
        number = read_float(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None
    if minimum is not None and number < minimum:
        raise InputError(f"{option}: must be at least {minimum:g}, not {text}")
    return number


def read_bytes(text: str, option: str) -> int:
    """`24GB` is 24 x 10^9 bytes, and `24GiB` is 24 x 2^30."""
    match = _SIZE.fullmatch(text.strip())
    assert match
    number, prefix, binary = match.groups()
    try:
        size = read_float(number)
    except ValueError as error:
        if has_decimal_comma(number):
            raise InputError(f"{option}: {error}") from None
        raise InputError(f"{option}: '{text}' is no size. Write 24GB, 512MB or 80GiB.") from None
    if prefix:
        size *= (1024 if binary else 1000) ** ("kmgt".index(prefix.lower()) + 1)
    elif number == text.strip() and 0 < size < 1024:
        raise InputError(f"{option}: '{text}' has no unit. Write {number}GB or {number}MB.")
    if not 1 <= size < math.inf:
        raise InputError(f"{option}: must be a size of at least one byte, not {text}")
    return round(size)


def read_duration(given: object, option: str) -> float:
    """The seconds in `90s`, `30m`, `1h30m`, a bare number of minutes, or a time of sbatch's."""
    text, seconds = str(given).strip().lower(), 0.0
    amount = r"(\d{1,9}(?:\.\d+)?) ?(d|h|min|m|s|$) ?"
    if re.fullmatch(f"(?:{amount}){{1,4}}", text):
        units = {"d": 86_400, "h": 3_600, "s": 1}
        seconds = sum(float(size) * units.get(unit, 60) for size, unit in re.findall(amount, text))
    elif match := re.fullmatch(
        r"(\d{1,9})-(\d\d?)(?::(\d\d?))?(?::(\d\d?))?", text
    ) or re.fullmatch(r"()(?:(\d{1,9}):)?(\d{1,9}):(\d\d?)", text):
        days, hours, minutes, rest = (int(part or 0) for part in match.groups())
        seconds = ((days * 24 + hours) * 60 + minutes) * 60 + rest
    if seconds <= 0:
        raise InputError(
            f"{option}: must be minutes, or such as 90s, 4h, 04:00:00 or 2-00:00:00, not {given!r}"
        )
    return seconds


def read_share(text: str, option: str) -> float:
    """`5%` or `0.05`. A bare 5 could mean either, and is refused."""
    if text.strip().endswith("%"):
        return read_amount(text.strip()[:-1], option) / 100
    share = read_amount(text, option)
    if share >= 1:
        raise InputError(f"{option}: '{text}' is ambiguous. Write {text}% or a share below 1.")
    return share


def read_difference(text: str, option: str) -> Effect:
    """`0.01`, or `0.5%` of the figure that it is compared with."""
    try:
        return read_effect(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None


def digits(value: float) -> str:
    """Three significant digits, with an exponent only for extreme values."""
    if value == 0 or not 1e-3 <= abs(value) < 1e9:
        return f"{value:.3g}"
    rounded = float(f"{value:.3g}")
    return f"{value:,.{max(0, 2 - math.floor(math.log10(abs(rounded))))}f}"


def as_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if abs(count) >= size * 0.9995:
            return f"{digits(count / size)} {unit}"
    return f"{count:.0f} B"


def as_count(count: int) -> str:
    for unit, size in (("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= size * 0.9995:
            return f"{digits(count / size)}{unit}"
    return str(count)


def as_seconds(seconds: float) -> str:
    if seconds == 0:
        return "0 s"
    steps = (("h", 3600, 7200), ("min", 60, 600), ("s", 1, 0.9995), ("ms", 1e-3, 0.9995e-3))
    for unit, size, start in steps:
        if seconds >= start:
            return f"{digits(seconds / size)} {unit}"
    return f"{digits(seconds * 1e6)} us"


def as_loss(loss: float) -> str:
    return format(loss, ".3f" if loss == 0 or 0.1 <= abs(loss) < 1e4 else "#.3g")


def as_gap(gap: float, loss: float = 1.0) -> str:
    """A difference from `loss`, with enough digits to show at that scale."""
    return format(gap, "+z.3f" if abs(gap) < 1e4 and abs(loss) >= 0.2 else "+z.3g")


def as_ratio(ratio: float) -> str:
    return f"{ratio:.2f}x" if 0.1 <= ratio < 100 else f"{digits(ratio)}x"


def listing(names: Iterable[str], most: int = 6) -> str:
    unique = list(dict.fromkeys(names))
    if len(unique) <= most or _EVERY_NAME.get():
        return ", ".join(unique)
    return f"{', '.join(unique[: most - 1])} and {len(unique) - most + 1:,} more"


@contextmanager
def unabridged() -> Iterator[None]:
    """Sentences written inside name everything, where they would end in "and 21 more"."""
    token = _EVERY_NAME.set(True)
    try:
        yield
    finally:
        _EVERY_NAME.reset(token)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
