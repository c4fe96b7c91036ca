"""Turns the settings into flags."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Annotated, Any, Literal, get_args, get_origin

import typer

from conversation.settings import SETTINGS_FILE, Limits, Settings, load_settings


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command `--path` and a flag for each setting, and passes it one `settings` argument."""

    @wraps(command)
    def run(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in Settings.model_fields}
        settings = load_settings(arguments.pop("path"), **given)
        command(settings=settings, **arguments)

    own = inspect.signature(command, eval_str=True).parameters.values()
    path = typer.Option(
        help=f"A Hub id, or a folder with a model or a {SETTINGS_FILE}",
        metavar="PATH",
        rich_help_panel="Settings",
    )
    parameters = [
        *(one.replace(kind=one.KEYWORD_ONLY) for one in own if one.name != "settings"),
        _unset("path", Annotated[str | None, path]),
        *map(_flag, sorted(Settings.model_fields, key=lambda name: name in Limits.model_fields)),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {one.name: one.annotation for one in parameters}
    return run


def _flag(name: str) -> inspect.Parameter:
    """Values stay strings here, so that the settings check them as they check the environment."""
    field = Settings.model_fields[name]
    kinds = get_args(field.annotation) or (field.annotation,)
    help_text = field.description if field.default is None else f"{field.description} ({field.default})"
    panel = "Limits" if name in Limits.model_fields else "Settings"
    if bool in kinds:
        return _unset(name, Annotated[bool | None, typer.Option(help=help_text, rich_help_panel="Switches")])
    if get_origin(field.annotation) is Literal:
        help_text = f"{field.description}: {', '.join(kinds)} ({field.default})"
    flag, metavar = f"--{name.replace('_', '-')}", "N" if int in kinds else "TEXT"
    option = typer.Option(flag, help=help_text, metavar=metavar, rich_help_panel=panel)
    return _unset(name, Annotated[str | None, option])


def _unset(name: str, annotation: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
