"""`kgen schema`."""

import json
from typing import Annotated

import typer

from kgen.errors import KgenError
from kgen.ops.json_schema import spec_schema
from kgen.spec.document import brief, suggest

_KINDS = ("op", "format")


def schema(
    kind: Annotated[str | None, typer.Argument(help="op or format. Default: one schema for both.")] = None,
) -> None:
    """Prints a JSON Schema of the specs, for editors."""
    if kind is not None and kind not in _KINDS:
        raise KgenError(f"there is no schema for {brief(kind)}. {suggest(kind, _KINDS)}")
    print(json.dumps(spec_schema(kind), indent=2))
