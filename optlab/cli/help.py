"""`--help` without Python's type names, which typer would show beside every parameter."""

from functools import partial
from typing import Any

from typer.core import TyperArgument, TyperCommand, TyperGroup


def _value_name(param: Any, ctx: Any) -> str | None:
    """What to type after an option: its metavar or its choices. A flag or argument has none."""
    if isinstance(param, TyperArgument) or param.is_flag:
        return None
    return param.metavar or param.display_type(ctx).strip("<>")


def _usage(argument: TyperArgument) -> str:
    name = argument.metavar or str(argument.name).upper()
    return name if argument.required or name.startswith("[") else f"[{name}]"


class _PlainHelp:
    def format_help(self, ctx: Any, formatter: Any) -> None:
        for param in ctx.command.get_params(ctx):
            param.display_type_rich = partial(_value_name, param)
            if isinstance(param, TyperArgument):
                param.metavar = param.metavar or str(param.name).upper()
        super().format_help(ctx, formatter)  # type: ignore[misc]


class Command(_PlainHelp, TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        arguments = (param for param in self.params if isinstance(param, TyperArgument))
        return ["[OPTIONS]", *map(_usage, arguments)]


class Commands(_PlainHelp, TyperGroup):
    pass
