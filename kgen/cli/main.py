"""The `kgen` command."""

import sys
from typing import Annotated

import typer

import kgen
from kgen.cli.autotune import autotune
from kgen.cli.bench import bench
from kgen.cli.build import build
from kgen.cli.compare import compare
from kgen.cli.explain import explain

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for _command in (build, autotune, bench, explain, compare):
    app.command()(_command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"kgen {kgen.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, is_eager=True)] = False,
) -> None:
    """Generates, compiles and tunes quantized inference kernels from YAML specs."""


def main(arguments: list[str] | None = None) -> None:
    try:
        app(arguments, prog_name="kgen")
    except kgen.KgenError as error:
        print(f"kgen: {error}", file=sys.stderr)
        sys.exit(1)
