"""Declaring a technique's options, and parsing their values."""

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

from optlab.errors import suggest

Options = Mapping[str, Any]
OptionKind = Literal["float", "int", "bool", "str", "path", "floats", "strings", "mapping", "any"]

_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_DECIMAL_COMMA = re.compile(r"[-+]?\d+(,\d+|(,\d{3})+(\.\d+)?)([eE][-+]?\d+)?")


@dataclass(frozen=True)
class Option:
    """One option. A default of None means "unset": the option is not passed on.

    Numbers must be finite, at least `minimum` and, where given, above `above` and below `below`.
    A `path` starts at the suite's folder, and the file's contents are part of a trial's identity.
    """

    kind: OptionKind
    default: Any = None
    help: str = ""
    choices: tuple[Any, ...] = ()
    minimum: float | None = 0
    above: float | None = None
    below: float | None = None
    maximum: float | None = None
    length: int | None = None

    def read(self, value: Any) -> Any:
        """The value in this option's type. Raises ValueError with the cause."""
        if value is None:
            if self.default is not None:
                raise ValueError("needs a value")
            return None
        if self.kind in ("floats", "strings"):
            items = list(value) if isinstance(value, list | tuple) else [value]
            if self.length is not None and len(items) != self.length:
                raise ValueError(
                    f"needs {self.length} values, but has {len(items)}. Write them in square "
                    "brackets, with decimal points, and a comma between them."
                )
            read_item = self._number if self.kind == "floats" else self._text
            return [read_item(item) for item in items]
        if self.kind in ("float", "int"):
            return self._number(value)
        if self.kind in ("str", "path"):
            return self._text(value)
        if self.kind == "bool":
            return read_bool(value)
        if self.kind == "mapping" and not isinstance(value, dict):
            raise ValueError(f"must be a mapping, not {value!r}")
        return value

    def _number(self, value: Any) -> float:
        number = read_int(value) if self.kind == "int" else read_float(value)
        if self.above is not None and number <= self.above:
            raise ValueError(f"must be above {self.above:g}, not {value}")
        if self.minimum is not None and number < self.minimum:
            raise ValueError(f"must be at least {self.minimum:g}, not {value}")
        if self.below is not None and number >= self.below:
            raise ValueError(f"must be below {self.below:g}, not {value}")
        if self.maximum is not None and number > self.maximum:
            raise ValueError(f"must be at most {self.maximum:g}, not {value}")
        if self.choices and number not in self.choices:
            raise ValueError(f"must be one of {', '.join(map(str, self.choices))}, not {value}")
        return number

    def _text(self, value: Any) -> str:
        if "none" in self.choices and as_switch(value) is False:
            return "none"
        if isinstance(value, list | dict | bool) or value is None:
            raise ValueError(f"must be text, not {value!r}")
        if not self.choices:
            return str(value)
        for choice in self.choices:
            if canonical(choice) == canonical(str(value)):
                return str(choice)
        raise ValueError(f"unknown value '{value}'. {suggest(str(value), self.choices)}")


@lru_cache(maxsize=4096)
def canonical(name: str) -> str:
    """A name in lower case and without separators: `AdamW_8bit` becomes `adamw8bit`."""
    return re.sub(r"[-_\s]", "", name.lower())


def has_decimal_comma(text: str) -> bool:
    return bool(_DECIMAL_COMMA.fullmatch(text.strip()))


def comma_fault(text: str) -> str:
    return f"'{text}' has a comma; write a decimal point and no thousands separator"


def read_float(value: Any) -> float:
    """A finite number, also from text such as `"1e-3"` or `"10_000"`."""
    if isinstance(value, str) and has_decimal_comma(value):
        raise ValueError(comma_fault(value))
    try:
        if isinstance(value, bool):
            raise TypeError
        # Papers and web pages have a minus sign in place of the hyphen.
        number = float(value.replace("\u2212", "-") if isinstance(value, str) else value)
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"must be a number, not {value!r}") from None
    if not math.isfinite(number):
        raise ValueError(f"must be a finite number, not {value}")
    return number


def read_int(value: Any) -> int:
    """A whole number, also from `1e3` or `"1_000"`."""
    number = read_float(value)
    if not number.is_integer():
        raise ValueError(f"must be a whole number, not {value}")
    if abs(number) > 2**64:
        raise ValueError(f"{value} is too large")
    with suppress(ValueError):
        return int(value)  # a float would lose the last digits of a long one
    return int(number)


def as_switch(value: Any) -> bool | None:
    """What true, yes, on, false, no or off mean; None for any other value."""
    if isinstance(value, str):
        return _BOOLEANS.get(value.strip().lower())
    return value if isinstance(value, bool) else None


def read_bool(value: Any) -> bool:
    """A truth value, also from yes, no, on and off."""
    if (switch := as_switch(value)) is not None:
        return switch
    if isinstance(value, int) and value in (0, 1):
        return bool(value)
    raise ValueError(f"must be true or false, not {value!r}")
