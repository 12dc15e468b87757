"""Reading the values of one axis: names, options, user code and labels."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from optlab import catalog
from optlab.catalog import AXES, OptimizerTechnique, Technique
from optlab.catalog.option import OptionKind, Options, as_switch, canonical
from optlab.catalog.param_groups import (
    PARAM_GROUPS,
    GroupError,
    Rules,
    flat_options,
    is_rules,
    read_rules,
)
from optlab.config.document import Document, Key, read_loose
from optlab.config.user_code import UserCode, find_user_code
from optlab.errors import InputError, suggest
from optlab.files import existing, file_digest, path_from
from optlab.schema.trial import Choice
from optlab.targets import load_target

_TAKE_TARGETS = ("workload", *(axis.name for axis in catalog.AXES.values() if axis.takes_target))


def can_be_off(kind: str) -> bool:
    """Whether `off` or an empty value means the default of an axis, workload or measure."""
    return AXES[kind].can_be_off if kind in AXES else kind == "measure"


def technique_named(axis: str, word: Any) -> Technique:
    """Raises InputError without a file and line, which the caller adds."""
    switch = False if word is None else as_switch(word)
    if switch is False and can_be_off(axis):
        return catalog.default(axis)
    if switch and axis in AXES and (when_on := AXES[axis].when_on):
        return catalog.find(axis, when_on)
    name = str(word)
    if "," in name:
        raise InputError(f"'{name}' is several values. Write them in brackets: [{name}]")
    if axis == "optimizer" and "." in name and all(map(str.isidentifier, name.split("."))):
        target = ":".join(name.rsplit(".", 1))
        raise InputError(f"unknown optimizer '{name}'. If it is a class, write {target}.")
    return catalog.find(axis, name.removeprefix("torch.") if axis == "precision" else name)


def unknown_key(name: str, known: Sequence[str]) -> str:
    return f"unknown key. {suggest(name, known)}"


def listed(value: Any, key: Key) -> list[tuple[Key, Any]]:
    """The items of a list with their keys. A single value counts as a list of one."""
    if isinstance(value, list):
        return [((*key, index), item) for index, item in enumerate(value)]
    return [(key, value)]


@dataclass
class ChoiceReader:
    document: Document
    folder: Path
    backends: Callable[[], Sequence[str]]
    """Lists dynamo's backends. That starts a worker, so it is called only for unknown names."""

    def read_axis(self, axis: str, value: Any, key: Key) -> list[Choice]:
        items = listed(value, key)
        if not items:
            raise self.document.error(key, "needs at least one value")
        choices = [self._read(axis, item, item_key) for item_key, item in items]
        labels: set[str] = set()
        for (item_key, _), choice in zip(items, choices, strict=True):
            if choice.label and choice.label in labels:
                raise self.document.error((*item_key, "label"), f"'{choice.label}' is used twice")
            labels.add(choice.label)
        twins: Counter[str] = Counter()
        uses: Counter[str] = Counter()
        names = _short_names(choices)
        differing, distinct = _differing(choices, names), []
        for choice, name in zip(choices, names, strict=True):
            if not (label := choice.label):
                label = plain = _describe(choice, name, differing[name])
                while label in labels:
                    uses[plain] += 1
                    label = f"{plain} #{uses[plain] + 1}"
                labels.add(label)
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
            code = self._with_location((*key, "target"), find_user_code, str(target), self.folder)
            name = name or (code.module if axis == "workload" else code.name)
            entry = catalog.custom(axis, str(name), code.target)
        elif name is not None:
            entry = self._find(axis, name, (*key, "name") if isinstance(item, dict) else key)
        else:
            hints = [word for word in given if "Did you" in suggest(word, ("name", "target"))]
            if hints:
                raise self.document.error(
                    (*key, hints[0]), unknown_key(hints[0], ("name", "target"))
                )
            raise self.document.error(key, "needs a name, or a target in your own code")

        digests = {"target": code.digest} if code else {}
        has_groups = _has_param_groups(entry, code, given)
        groups = given.pop(PARAM_GROUPS) if has_groups else None
        options = entry.with_defaults(
            {
                word: self._option(entry, code, word, value, key, digests)
                for word, value in given.items()
            }
        )
        if fault := entry.validate(options):
            raise self.document.error(key, fault)
        if groups not in (None, {}):
            options[PARAM_GROUPS] = self._param_groups(entry, code, groups, options, key)
        if entry.locate:
            place = (*key, "data") if "data" in given else key
            options, found = self._with_location(
                place, load_target(entry.locate), options, self.folder
            )
            digests |= found
        return Choice(
            axis=axis,
            name=entry.name,
            label=self.document.text((*key, "label"), label),
            options=options,
            target=code.target if code else None,
            search_path=code.search_path if code else (),
            digests=digests,
        )

    def _param_groups(
        self, entry: Technique, code: UserCode | None, given: Any, options: Options, key: Key
    ) -> Rules:
        assert isinstance(entry, OptimizerTechnique)
        key = (*key, PARAM_GROUPS)
        if entry.open_options and is_rules(given):
            given = {
                selector: {
                    name: self._users_group_option(entry, code, name, value, (*key, selector))
                    for name, value in rule.items()
                }
                for selector, rule in given.items()
            }
        try:
            return read_rules(entry, given, options)
        except GroupError as error:
            raise self.document.error((*key, *error.key), error.cause) from None

    def _users_group_option(
        self, entry: Technique, code: UserCode | None, name: str, value: Any, key: Key
    ) -> Any:
        if name in ("lr", "lr_scale"):
            return value
        if code and code.keywords is not None and name not in code.keywords:
            known = [*code.keywords[1:], "lr_scale"]
            raise self.document.error((*key, name), unknown_key(name, known))
        return self._option(entry, code, name, value, key, {})

    def _as_mapping(self, axis: str, item: Any, key: Key) -> dict[str, Any]:
        if isinstance(item, dict):
            return dict(item)
        if item is None:
            if not can_be_off(axis):
                raise self.document.error(key, "needs a value")
            return {"name": catalog.default(axis).name}
        if isinstance(item, list):
            raise self.document.error(key, "must be a name or a mapping, not a list")
        return {"target" if ":" in str(item) else "name": str(item)}

    def _find(self, axis: str, name: Any, key: Key) -> Technique:
        try:
            return technique_named(axis, name)
        except InputError as error:
            if axis != "compile" or "," in (name := str(name)):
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
            raise self.document.error(key, unknown_key(name, _keys(entry)))
        if option is None:
            kind = code.kinds.get(name) if code else None
            return self._users_option(name, kind, value, key, digests)
        if option.kind in ("str", "path") and type(value) in (int, float):
            value = self.document.text(key, value)  # a revision 1234e56, or a file 007
        try:
            value = option.read(value)
        except ValueError as error:
            raise self.document.error(key, str(error)) from None
        if option.kind == "path" and value is not None:
            path = self._with_location(key, path_from, self.folder, value).resolve()
            digests[name] = self._with_location(key, file_digest, path)
            return str(path)
        return read_loose(self.document, key, value) if option.kind == "mapping" else value

    def _users_option(
        self, name: str, kind: OptionKind | None, value: Any, key: Key, digests: dict[str, str]
    ) -> Any:
        """An option of user code, of type `kind` in its signature. Paths become absolute."""
        spelling = value if isinstance(value, str) else self.document.unquoted.get(key, ".")
        if kind != "str" or not isinstance(value, str):
            value = read_loose(self.document, key, value, trust_quotes=kind in (None, "str"))
        if kind == "int" and isinstance(value, float) and value % 1 == 0 and "." not in spelling:
            return int(value)  # YAML reads 1e3 as a float
        if isinstance(value, str) and ("." in value or "/" in value):
            path = existing(self.folder, value)
            if path and path.is_file():
                digests[name] = value  # so moving the project changes no id
                return str(path.resolve())
        return value

    def _with_location(self, key: Key, function: Callable[..., Any], *args: Any) -> Any:
        try:
            return function(*args)
        except InputError as error:
            raise self.document.error(key, str(error)) from None


def _keys(entry: Technique) -> list[str]:
    return [*entry.options, *[PARAM_GROUPS] * isinstance(entry, OptimizerTechnique), "label"]


def _has_param_groups(entry: Technique, code: UserCode | None, given: Options) -> bool:
    """Whether `param_groups` is given, and is not an argument of the user's own optimizer."""
    if not isinstance(entry, OptimizerTechnique) or PARAM_GROUPS not in given:
        return False
    if not entry.open_options:
        return PARAM_GROUPS not in entry.options
    if code and code.keywords is not None:
        return PARAM_GROUPS not in code.keywords[1:]
    return is_rules(given[PARAM_GROUPS])  # The trial sees the signature, and decides.


def _short_names(choices: list[Choice]) -> list[str]:
    """A workload goes by its function, with the module where several have such a function."""
    owners = defaultdict(set)
    for choice in choices:
        owners[choice.function or choice.name].add(choice.name)
    return [
        f"{choice.name}:{choice.function}"
        if choice.function and len(owners[choice.function]) > 1
        else choice.function or choice.name
        for choice in choices
    ]


def _differing(choices: list[Choice], names: list[str]) -> dict[str, set[str]]:
    """For each name, the options in which the choices of that name do not all agree."""
    firsts: dict[str, Options] = {}
    differing: dict[str, set[str]] = defaultdict(set)
    for choice, name in zip(choices, names, strict=True):
        own = flat_options(choice.options)
        first = firsts.setdefault(name, own)
        differing[name].update(n for n in {*first, *own} if first.get(n) != own.get(n))
    return differing


def _describe(choice: Choice, short_name: str, distinguishing: set[str]) -> str:
    """Its name, and the options that set it apart from others of that name."""
    words, options = [short_name], flat_options(choice.options)
    differing = [name for name in options if name in distinguishing]
    if "model" in differing and "revision" in differing:  # each model has its own commits
        differing.remove("revision")
    if "size" in differing:  # a size implies the options that it sets
        implied = choice.technique.with_defaults({"size": choice.options["size"]})
        differing = [n for n in differing if n == "size" or options[n] != implied.get(n)]
    for name in differing:
        value = options[name]
        if name in choice.digests:
            value = Path(str(value)).name
        words.append(f"{name}={value:g}" if isinstance(value, float) else f"{name}={value}")
    return " ".join(words)
