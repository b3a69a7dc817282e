"""The `kgen` command."""

import importlib
import sys
from typing import Annotated

import typer

import kgen

# Each is in the module of its name: a function, or a group of them.
COMMANDS = (
    "generate",
    "quantize",
    "evaluate",
    "build",
    "compile",
    "autotune",
    "bench",
    "explain",
    "verify",
    "decompose",
    "compare",
    "records",
    "cache",
    "doctor",
    "schema",
)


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
            command = getattr(importlib.import_module(f"kgen.cli.{name}"), name)
            if isinstance(command, typer.Typer):
                app.add_typer(command, name=name)
            else:
                app.command()(command)
    return app


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        _app(arguments)(arguments, prog_name="kgen")
    except (kgen.KgenError, MemoryError) as error:
        print(f"kgen: {str(error) or 'out of memory'}", file=sys.stderr)
        sys.exit(1)
