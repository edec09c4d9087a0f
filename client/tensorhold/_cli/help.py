"""Keeps Python's types, such as `<bool>` and `<list[str]>`, out of `--help`. Typer has no setting for that."""

from typing import Any

from typer.core import TyperGroup


class PlainHelp(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _hide_types(self, ctx)
        super().format_help(ctx, formatter)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if command := super().get_command(ctx, cmd_name):
            _hide_types(command, ctx)
        return command


def _hide_types(command: Any, context: Any) -> None:
    """An option that takes a value still shows its metavar. An argument's is in the column before."""
    for parameter in command.get_params(context):
        shown = parameter.metavar if parameter.param_type_name == "option" else None
        parameter.display_type_rich = lambda ctx, shown=shown: shown or ""
