"""Another tool's config, which tracks whether each key was converted."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from optlab.catalog.option import Option, canonical, comma_fault, has_decimal_comma
from optlab.config.document import Document, Key, parse_document, read_loose
from optlab.config.ds_config import is_auto
from optlab.convert.unread import Harmless, why_unread
from optlab.errors import InputError

FLAG = Option("bool")
TEXT = Option("str")
COUNT = Option("int", minimum=1)
WHOLE = Option("int")
AMOUNT = Option("float")
POSITIVE = Option("float", above=0)
SHARE = Option("float", maximum=1)
ANY = Option("any")

_VARIABLE = re.compile(r"\$[\w{(@*]|`|^\?\?\?$")
_UNKNOWN = "its value comes from a variable or a command, and is known only when the tool runs"


@dataclass(frozen=True)
class LeftOut:
    place: str
    key: str
    why: str
    changes_training: bool = True


@dataclass(frozen=True)
class Config:
    """A section of a document. All sections of one document share their bookkeeping."""

    document: Document
    path: Key = ()
    outcomes: dict[Key, str | None] = field(default_factory=dict)
    """None for a key that was carried over, or why it was not."""
    defaults: dict[str, Any] = field(default_factory=dict)
    """The defaults that were used for keys which the document does not set."""

    @property
    def value(self) -> Any:
        value = self.document.value
        for part in self.path:
            if isinstance(value, list) and isinstance(part, int):
                value = value[part]
            else:
                value = value.get(part) if isinstance(value, dict) else None
        return "auto" if is_auto(value) else value.strip() if isinstance(value, str) else value

    def names(self) -> list[str]:
        return list(self.value) if isinstance(self.value, dict) else []

    def at(self, *parts: str | int) -> "Config":
        return replace(self, path=(*self.path, *parts))

    def section(self, name: str) -> "Config":
        """A mapping, which may be absent, or written as JSON or as `a=1, b=2` in a string."""
        if isinstance(text := self.peek(name), str):
            self.value[name] = self._parsed(name, text)
        if not isinstance(self.peek(name), dict | None):
            raise self.error(name, f"must be a mapping, not {self.peek(name)!r}")
        return self.at(name)

    def peek(self, name: str) -> Any:
        """Read a value without marking it converted. None if unset, "auto" or a variable."""
        value = self.at(name).value
        if isinstance(value, list) and any(map(_is_variable, value)):
            return None
        unset = isinstance(value, str) and value in ("", "auto", "None", "null")
        return None if unset or _is_variable(value) else value

    def has(self, name: str) -> bool:
        return self.peek(name) is not None

    def first(self, *names: str) -> str:
        """The first of a setting's alternative names that the document uses."""
        return next(
            filter(self.has, names), next((n for n in names if n in self.names()), names[0])
        )

    def take(self, name: str, option: Option, default: Any = None) -> Any:
        """Read a key and mark it converted. `default` is the source tool's default."""
        key, raw = (*self.path, name), self.at(name).value
        if not self.has(name):
            if any(map(_is_variable, raw if isinstance(raw, list) else [raw])):
                self.outcomes[key] = _UNKNOWN
            elif raw != "auto" or default is not None:
                self.outcomes[key] = None
            if default not in (None, False):
                self.defaults[_dotted(key)] = default
            return default
        self.outcomes[key] = None
        try:
            return option.read(raw)
        except ValueError as error:
            raise self.error(name, str(error)) from None

    def take_word(self, name: str, known: Iterable[str], default: str | None = None) -> Any:
        """Like `take`, for a name that is matched to `known` ignoring case and separators."""
        if (written := self.take(name, TEXT, default)) is None:
            return None
        return next((x for x in known if canonical(x) == canonical(written)), written.lower())

    def take_loose(self, name: str) -> Any:
        """Like `take`, for a value whose type only the source tool knows."""
        return read_loose(
            self.document, (*self.path, name), self.take(name, ANY), trust_quotes=False
        )

    def drop(self, why: str, *names: str) -> None:
        """Record why these keys are not converted: as a warning, unless `why` is `Harmless`."""
        present = self.value if isinstance(self.value, dict) else {}
        for name in filter(present.__contains__, names):
            self.outcomes[(*self.path, name)] = why

    def drop_rest(self, why: str) -> None:
        """Like `drop`, for every key of this section that has not been read."""
        touched = {key[: len(self.path) + 1] for key in self.outcomes}
        self.drop(why, *(name for name in self.names() if (*self.path, name) not in touched))

    def error(self, name: str, cause: str) -> InputError:
        return self.document.error((*self.path, name), cause)

    def left_out(self) -> Iterator[LeftOut]:
        """Every key below this section that was not carried over, in the document's order."""
        return self._left_out({key[:n] for key in self.outcomes for n in range(len(key) + 1)})

    def _left_out(self, touched: set[Key]) -> Iterator[LeftOut]:
        value = self.value
        read_within = self.path in touched
        why = self.outcomes.get(self.path)
        if why is None and isinstance(value, dict) and self.path not in self.outcomes:
            for name in value:
                yield from self.at(name)._left_out(touched)
            return
        if (
            why is None
            and self.path not in self.outcomes
            and isinstance(value, list)
            and read_within
        ):
            for index in range(len(value)):
                yield from self.at(index)._left_out(touched)
            return
        key = _dotted(self.path)
        if self.path not in self.outcomes:
            why = why_unread(re.sub(r"^(train\w+_arg\w+|deepspeed)\.", "", key), value)
        if why:
            harmless = isinstance(why, Harmless) or value in (None, "", [])
            yield LeftOut(self.document.place(self.path), key, str(why), not harmless)

    def _parsed(self, name: str, text: str) -> Any:
        if text.lstrip().startswith("{"):
            try:
                return parse_document(text, "its text").value
            except InputError as error:
                raise self.error(name, str(error)) from None
        parsed: dict[str, str] = {}
        before = ""
        for pair in filter(None, "".join(text.split()).split(",")):
            key, equals, value = pair.partition("=")
            if not equals and has_decimal_comma(f"{before},{pair}"):
                raise self.error(name, comma_fault(f"{before},{pair}"))
            if not equals:
                raise self.error(name, f"must be a mapping, or text such as a=1,b=2, not {text!r}")
            if key in parsed:
                raise self.error(name, f"{key} is set twice")
            parsed[key] = before = value
        return parsed


def _is_variable(value: Any) -> bool:
    return isinstance(value, str) and bool(_VARIABLE.search(value))


def _dotted(key: Key) -> str:
    return ".".join(map(str, key))
