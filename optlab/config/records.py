"""Validating a section of a suite, with an error that names the line and the key."""

import re
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from optlab.config.choices import unknown_key
from optlab.config.document import Document, Key
from optlab.errors import suggest

Settings = TypeVar("Settings", bound=BaseModel)


def read_record(
    kind: type[Settings], value: Any, document: Document, key: Key, skip: int = 0
) -> Settings:
    """`key` is where `value` stands, and replaces the first `skip` parts of an error's path."""
    try:
        return kind.model_validate({} if value is None else value)
    except ValidationError as error:
        fault = error.errors()[0]
    key = (*key, *fault["loc"][skip:])
    context = fault.get("ctx", {})
    if fault["type"] == "extra_forbidden":
        for part in fault["loc"][:-1]:
            inner: Any = kind.model_fields[str(part)].annotation
            kind = next((x for x in (inner, *get_args(inner)) if hasattr(x, "model_fields")), kind)
        cause = unknown_key(str(key[-1]), list(kind.model_fields))
    elif fault["type"] == "literal_error":
        known = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        cause = f"unknown value '{fault['input']}'. {suggest(str(fault['input']), known)}"
    elif fault["type"] == "value_error":
        cause = str(context["error"])
    elif fault["type"] == "model_type":
        cause = f"must be a mapping, not {fault['input']!r}"
        if re.match(r"\w+\s*[:=]", str(fault["input"])):
            cause += ". Write key: value, with a space after the colon."
    else:
        cause = f"{fault['msg'].replace('Input should', 'must')}, not {fault['input']!r}"
    raise document.error(key, cause)
