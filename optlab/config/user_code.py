"""Finding, checking and hashing the user's code without running it."""

import ast
import hashlib
import importlib.util
import sys
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import PathFinder
from itertools import zip_longest
from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from optlab.catalog.option import OptionKind
from optlab.errors import InputError, suggest
from optlab.files import path_from
from optlab.targets import SAVED_SUFFIX

_INSTALLED = {Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "purelib", "platlib")}
KINDS: dict[str, OptionKind] = {"int": "int", "float": "float", "bool": "bool", "str": "str"}


@dataclass(frozen=True)
class UserCode:
    target: str
    """With an absolute path, if it names a file."""
    name: str
    module: str
    search_path: tuple[str, ...]
    digest: str
    """Hash of the file, and of every user file that it imports."""
    keywords: tuple[str, ...] | None
    """Its argument names, or None if the source does not show them all."""
    kinds: dict[str, OptionKind]
    """The type of each argument that has a simple annotation or default."""


@dataclass(frozen=True)
class SavedObject:
    """The first line of the file that holds an object of a notebook or script."""

    name: str
    digest: str
    python: str
    files: list[str]
    """The user's modules that it refers to, and that a trial will import."""
    search_path: list[str]
    keywords: list[str] | None
    kinds: dict[str, OptionKind]


def find_user_code(target: str, folder: Path) -> UserCode:
    where, _, attribute = target.rpartition(":")
    if not where or not all(part.isidentifier() for part in attribute.split(".")):
        raise InputError(f"write '{target}' as file.py:name or package.module:name")
    roots = list(dict.fromkeys([folder, Path.cwd()]))
    if where.endswith(SAVED_SUFFIX):
        return _saved_code(path_from(folder, where))
    if where.endswith(".py"):
        path = path_from(folder, where).resolve()
        if not path.is_file():
            nearby = [each.name for each in path.parent.glob("*.py")]
            hint = suggest(path.name, nearby) if nearby else "Paths start at the suite's folder."
            raise InputError(f"there is no file {path}. {hint}")
        target, module, roots = f"{path}:{attribute}", path.stem, [path.parent, *roots]
    else:
        found = module_file(where, roots)
        if found is None:
            raise InputError(f"there is no module '{where}' beside the suite or installed")
        path, module = found, where.rpartition(".")[2]
    arguments = _arguments(_parse(path), attribute, path)
    digest = hashlib.sha256(attribute.encode())
    if is_installed(path):
        owners = metadata.packages_distributions().get(where.partition(".")[0], [])
        digest.update(repr([where, *map(metadata.version, owners)]).encode())
    digest.update(_source_digests([path], roots))
    return UserCode(
        target=target,
        name=attribute.rpartition(".")[2],
        module=module,
        search_path=tuple(map(str, dict.fromkeys(roots))),
        digest=digest.hexdigest(),
        keywords=_keywords(arguments),
        kinds=_kinds(arguments) if arguments else {},
    )


def _saved_code(path: Path) -> UserCode:
    again = "Call optlab.run again in the notebook or script that it came from."
    try:
        with path.open("rb") as file:
            saved = TypeAdapter(SavedObject).validate_json(file.readline())
        roots = [Path(folder) for folder in saved.search_path]
        sources = _source_digests([Path(file) for file in saved.files], roots)
    except OSError as error:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}. {again}") from None
    except ValidationError:
        raise InputError(f"{path}: is not an object that optlab saved. {again}") from None
    if saved.python != sys.implementation.cache_tag:
        raise InputError(f"{path}: was saved by another version of Python. {again}")
    return UserCode(
        target=f"{path}:{saved.name}",
        name=saved.name,
        module=saved.name,
        search_path=tuple(saved.search_path),
        digest=hashlib.sha256(saved.digest.encode() + sources).hexdigest(),
        keywords=None if saved.keywords is None else tuple(saved.keywords),
        kinds=saved.kinds,
    )


def _source_digests(files: list[Path], roots: list[Path]) -> bytes:
    texts = (source.read_bytes().replace(b"\r\n", b"\n") for source in _sources(files, roots))
    return b"".join(hashlib.sha256(text).digest() for text in texts)


def constants_in(path: Path) -> dict[str, object]:
    """The names that a file of the user's sets once, to a number, a string or a flag."""
    if is_installed(path) or (tree := _parse(path)) is None:
        return {}
    names = (node for node in ast.walk(tree) if isinstance(node, ast.Name))
    stores = Counter(node.id for node in names if isinstance(node.ctx, ast.Store))
    found: dict[str, object] = {}
    for node in tree.body:
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant(value)) | ast.AnnAssign(
                ast.Name(name), _, ast.Constant(value)
            ) if stores[name] == 1:
                found[name] = value
    return found


def is_installed(path: Path) -> bool:
    return any(path.is_relative_to(folder) for folder in _INSTALLED)


def module_file(name: str, roots: Iterable[Path]) -> Path | None:
    top, *parts = name.split(".")
    if not all(part.isidentifier() for part in (top, *parts)):
        return None
    spec = PathFinder.find_spec(top, [*map(str, roots), *sys.path])
    if spec is None and top not in sys.modules:
        spec = importlib.util.find_spec(top)  # an editable install; this imports nothing
    elif spec is None:
        spec = getattr(sys.modules[top], "__spec__", None)
    for part in parts:
        if spec is None or not spec.submodule_search_locations:
            return None
        spec = PathFinder.find_spec(part, list(spec.submodule_search_locations))
    return Path(spec.origin).resolve() if spec and spec.has_location and spec.origin else None


def _parse(path: Path) -> ast.Module | None:
    if path.suffix != ".py":
        return None
    try:
        return ast.parse(path.read_bytes(), str(path))
    except SyntaxError as error:
        raise InputError(f"{path}:{error.lineno or 1}: {error.msg}") from None
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read: {error}") from None


def _sources(files: list[Path], roots: list[Path]) -> list[Path]:
    found = list(files)
    for path in found:
        if not is_installed(path):
            for imported in _imports(path, roots):
                if imported and imported not in found and not is_installed(imported):
                    found.append(imported)
    return found


def _imports(path: Path, roots: list[Path]) -> Iterator[Path | None]:
    try:
        tree = _parse(path)
    except InputError:
        return  # it may never be imported, and if it is, the trial says what is wrong
    for node in ast.walk(tree) if tree else ():
        where = roots
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = [node.module] if node.module else []
            if 0 < node.level < len(path.parents):
                base.insert(0, path.parents[node.level - 1].name)
                where = [path.parents[node.level]]
            names = [".".join([*base, alias.name]) for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names):
            if parts[0] != "optlab":
                for length in range(1, len(parts) + 1):
                    yield module_file(".".join(parts[:length]), where)


def _arguments(tree: ast.Module | None, attribute: str, path: Path) -> ast.arguments | None:
    """The attribute's signature, if the source shows it. Raises if the file cannot define it."""
    if tree is None:
        return None
    first = attribute.partition(".")[0]
    defined = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
    words = {
        getattr(node, key, None) for node in ast.walk(tree) for key in ("id", "name", "asname")
    }
    if not words & {first, "*", "__getattr__", "globals"}:
        hint = suggest(first, [node.name for node in defined]) if defined else ""
        raise InputError(f"{path} does not define '{first}'. {hint}".strip())
    node = next((node for node in reversed(defined) if node.name == attribute), None)
    if node is None or node.decorator_list:
        return None
    if isinstance(node, ast.ClassDef):
        methods = [each for each in node.body if isinstance(each, ast.FunctionDef)]
        node = next((each for each in methods if each.name == "__init__"), None)
    return node.args if node else None


def _keywords(arguments: ast.arguments | None) -> tuple[str, ...] | None:
    if arguments is None or arguments.kwarg:
        return None
    return tuple(arg.arg for arg in (*arguments.args, *arguments.kwonlyargs) if arg.arg != "self")


def _kinds(arguments: ast.arguments) -> dict[str, OptionKind]:
    positional = zip_longest(reversed(arguments.args), reversed(arguments.defaults))
    kinds = {}
    for arg, default in (
        *positional,
        *zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True),
    ):
        if arg is None:  # the default of a positional-only argument
            continue
        shown = type(default.value).__name__ if isinstance(default, ast.Constant) else ""
        shown = ast.unparse(arg.annotation).removesuffix(" | None") if arg.annotation else shown
        if shown in KINDS:
            kinds[arg.arg] = KINDS[shown]
    return kinds
