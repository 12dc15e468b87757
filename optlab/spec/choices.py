"""Reading the values of one axis: names, options, users' code and labels."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optlab import catalog
from optlab.catalog import Technique
from optlab.catalog.option import canonical
from optlab.errors import InputError, suggest
from optlab.files import file_digest
from optlab.spec.document import Document, Key
from optlab.spec.trial import Choice
from optlab.spec.user_code import UserCode, find_user_code
from optlab.targets import load_target

_TAKE_TARGETS = ("optimizer", "workload", "compile")


def unknown_key(name: str, known: Sequence[str]) -> str:
    if name.isdecimal():  # in {lr: 0,001} the comma ends the value, and 001 becomes a key
        return "unknown key. If it is the end of a number, write a decimal point, not a comma."
    return f"unknown key. {suggest(name, known)}"


def listed(value: Any, key: Key) -> list[tuple[Key, Any]]:
    """The items of a list with their keys; a single value stands for a list of one."""
    if isinstance(value, list):
        return [((*key, index), item) for index, item in enumerate(value)]
    return [(key, value)]


@dataclass
class ChoiceReader:
    document: Document
    folder: Path
    backends: Callable[[], Sequence[str]]
    """Dynamo's backends. Asking starts a worker, so it waits for a name that the catalog lacks."""

    def read_axis(self, axis: str, value: Any, key: Key) -> list[Choice]:
        items = listed(value, key)
        if not items:
            raise self.document.error(key, "needs at least one value")
        choices = [self._read(axis, item, item_key) for item_key, item in items]
        twins: Counter[str] = Counter()
        labels: Counter[str] = Counter()
        distinct = []
        for (item_key, item), choice in zip(items, choices, strict=True):
            label = choice.label or _describe(choice, choices)
            labels[label] += 1
            if labels[label] > 1:
                if isinstance(item, dict) and "label" in item:
                    raise self.document.error((*item_key, "label"), f"'{label}' is used twice")
                label = f"{label} #{labels[label]}"
            fields = choice.model_dump() | {"label": label, "twin": twins[choice.id]}
            twins[choice.id] += 1
            distinct.append(Choice.model_validate(fields))
        return distinct

    def _read(self, axis: str, item: Any, key: Key) -> Choice:
        given = self._as_mapping(axis, item, key)
        name, target, label = (given.pop(word, None) for word in ("name", "target", "label"))
        code = None
        if target is not None:
            if axis not in _TAKE_TARGETS:
                cause = f"only {', '.join(_TAKE_TARGETS)} take one; use an entry point"
                raise self.document.error((*key, "target"), cause)
            code = self._locating((*key, "target"), find_user_code, str(target), self.folder)
            name = name or (code.module if axis == "workload" else code.name)
            entry = catalog.custom(axis, str(name), code.target)
        elif name is not None:
            entry = self._find(axis, str(name), (*key, "name") if isinstance(item, dict) else key)
        else:
            hints = [word for word in given if "Did you" in suggest(word, ("name", "target"))]
            if hints:
                raise self.document.error(
                    (*key, hints[0]), unknown_key(hints[0], ("name", "target"))
                )
            raise self.document.error(key, "needs a name, or a target in your own code")

        digests = {"target": code.digest} if code else {}
        options = entry.with_defaults(
            {
                word: self._option(entry, code, word, value, key, digests)
                for word, value in given.items()
            }
        )
        if fault := entry.validate(options):
            raise self.document.error(key, fault)
        if entry.locate:
            place = (*key, "data") if "data" in given else key
            options, found = self._locating(place, load_target(entry.locate), options, self.folder)
            digests |= found
        return Choice(
            axis=axis,
            name=entry.name,
            label="" if label is None else str(label),
            options=options,
            target=code.target if code else None,
            search_path=code.search_path if code else (),
            digests=digests,
        )

    def _as_mapping(self, axis: str, item: Any, key: Key) -> dict[str, Any]:
        if isinstance(item, dict):
            return dict(item)
        if item is None or item is False:
            if axis in ("workload", "optimizer", "precision"):
                raise self.document.error(key, "needs a value")
            return {"name": catalog.default(axis).name}
        if isinstance(item, list):
            raise self.document.error(key, "must be a name or a mapping, not a list")
        return {"target" if ":" in str(item) else "name": str(item)}

    def _find(self, axis: str, name: str, key: Key) -> Technique:
        try:
            return catalog.find(axis, name)
        except InputError as error:
            if axis not in ("workload", "optimizer", "precision") and name.lower() in ("no", "off"):
                return catalog.default(axis)
            if axis != "compile":
                raise self.document.error(key, str(error)) from None
        registered = self.backends()
        for backend in registered:
            if canonical(backend) == canonical(name):
                return catalog.custom(axis, backend, None)
        hint = suggest(name, [*catalog.techniques(axis), *registered])
        raise self.document.error(key, f"unknown compile backend '{name}'. {hint}")

    def _option(
        self,
        entry: Technique,
        code: UserCode | None,
        name: str,
        value: Any,
        key: Key,
        digests: dict[str, str],
    ) -> Any:
        key = (*key, name)
        option = entry.options.get(name)
        known = code.keywords if code and entry.open_options else None
        if known is not None and name not in known:
            raise self.document.error(key, unknown_key(name, known))
        if option is None and (not entry.open_options or name.isdecimal()):
            raise self.document.error(key, unknown_key(name, [*entry.options, "label"]))
        if option is None:
            return self._users_option(name, value, key, digests)
        try:
            value = option.read(value)
        except ValueError as error:
            raise self.document.error(key, str(error)) from None
        if option.kind == "path" and value is not None:
            path = (self.folder / Path(value).expanduser()).resolve()
            digests[name] = self._locating(key, file_digest, path)
            return str(path)
        return value

    def _users_option(self, name: str, value: Any, key: Key, digests: dict[str, str]) -> Any:
        """It is passed on as written, except that the path of a file is made absolute."""
        try:
            json.dumps(value, allow_nan=False)
        except (ValueError, TypeError):
            raise self.document.error(
                key, "must hold finite numbers, text, lists or mappings"
            ) from None
        if isinstance(value, str) and ("." in value or "/" in value):
            try:
                path = self.folder / value
                if path.is_file():
                    digests[name] = value  # so the id is the same wherever the project lies
                    return str(path.resolve())
            except OSError:
                pass  # too long for a path, so it is ordinary text
        return value

    def _locating(self, key: Key, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except InputError as error:
            raise self.document.error(key, str(error)) from None


def _describe(choice: Choice, axis: list[Choice]) -> str:
    """Its name, and the options that set it apart from others of that name."""
    namesakes = [other for other in axis if other.name == choice.name and other is not choice]
    words = [choice.name]
    differing = [
        name
        for name, value in choice.options.items()
        if any(other.options.get(name) != value for other in namesakes)
    ]
    if "model" in differing and "revision" in differing:  # each model has its own commits
        differing.remove("revision")
    if "size" in differing:  # a size implies the options that it sets
        implied = choice.technique.with_defaults({"size": choice.options["size"]})
        differing = [n for n in differing if n == "size" or choice.options[n] != implied.get(n)]
    for name in differing:
        value = choice.options[name]
        if name in choice.digests:
            value = Path(str(value)).name
        words.append(f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}")
    return " ".join(words)
