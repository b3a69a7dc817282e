"""The `kgen` command."""

import importlib
import sys
from typing import Annotated

import typer

import kgen

COMMANDS = ("build", "autotune", "bench", "explain", "compare")  # each is a function in the module of its name


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kgen {kgen.__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    """Generates, compiles and tunes quantized inference kernels from YAML specs."""


def _app(arguments: list[str]) -> typer.Typer:
    """With only the command that is asked for, since the others take time to import."""
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_options)
    if arguments[:1] != ["--version"]:
        for name in [name for name in arguments[:1] if name in COMMANDS] or COMMANDS:
            app.command()(getattr(importlib.import_module(f"kgen.cli.{name}"), name))
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        _app(arguments)(arguments, prog_name="kgen")
    except kgen.KgenError as error:
        print(f"kgen: {error}", file=sys.stderr)
        sys.exit(1)
