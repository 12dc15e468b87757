"""Choosing modules by name."""

from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch import nn

Patterns = str | Iterable[str] | None


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a pattern equals a run of whole parts of a dotted name; `*` and `?` are wildcards.

    `attn`, `blocks.0` and `*.qkv` all match `blocks.0.attn.qkv`. `blocks.1` misses `blocks.10`.
    A leading `^` holds the pattern to the start of the name.
    """
    return any(
        fnmatchcase(f".{name}.", f".{each[1:]}.*" if each.startswith("^") else f"*.{each}.*")
        for each in patterns
    )


def checked_patterns(model: nn.Module, option: str, patterns: Patterns) -> list[str]:
    """The patterns as a list. One that names no module is a typo, and is refused."""
    listed = [patterns] if isinstance(patterns, str) else list(patterns or ())
    names = [name for name, _ in model.named_modules(remove_duplicate=False) if name]
    for pattern in listed:
        if not isinstance(pattern, str):
            raise ValueError(f"{option} takes module names or patterns as strings, not {pattern!r}")
        if not any(matches(name, [pattern]) for name in names):
            parts = dict.fromkeys(name.rpartition(".")[2] for name in names)
            known = ", ".join([part for part in parts if not part.isdigit()][:24] or list(parts))
            raise ValueError(f"{option}: {pattern!r} matches no module. The model has: {known}")
    return listed
