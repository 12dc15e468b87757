"""Reading untyped values that are passed on to other code."""

import math
import re
from contextlib import suppress
from functools import partial
from typing import Any

from optlab.catalog.option import comma_fault, has_decimal_comma, read_bool, read_float, read_int
from optlab.config.document import Document, Key


def read_loose(
    document: Document,
    key: Key,
    value: Any,
    *,
    trust_quotes: bool = True,
    text_keys: re.Pattern[str] | None = None,
) -> Any:
    """Convert `no` and `off` to False, since as strings they are truthy, and refuse NaN.

    Quoted text stays text, unless quotes are not trusted: then `"0.1"` is a number too, except
    under a key that `text_keys` matches.
    """
    read_item = partial(read_loose, document, trust_quotes=trust_quotes, text_keys=text_keys)
    if isinstance(value, dict):
        return {name: read_item((*key, name), item) for name, item in value.items()}
    if isinstance(value, list):
        return [read_item((*key, index), item) for index, item in enumerate(value)]
    if isinstance(value, float) and not math.isfinite(value):
        raise document.error(key, f"must be a finite number, not {value}")
    if not isinstance(value, str):
        return value
    keeps_quotes = trust_quotes or (text_keys and text_keys.search(str(key[-1])))
    if keeps_quotes and key not in document.unquoted:
        return value
    if has_decimal_comma(value):
        raise document.error(key, comma_fault(value) + ", or quote it if it is text" * trust_quotes)
    if value.lower() == "nan" or value.lstrip("-") == "Infinity":
        raise document.error(key, f"must be a finite number, not {value}")
    for read in (read_bool, *(() if trust_quotes else (_read_number,))):
        with suppress(ValueError):
            return read(value)
    return None if value == "None" else value


def _read_number(text: str) -> float:
    return read_int(text) if text.strip(" +-").replace("_", "").isdecimal() else read_float(text)
