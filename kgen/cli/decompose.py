"""`kgen decompose`."""

from pathlib import Path
from typing import Annotated

import typer

from kgen.graph import forms
from kgen.graph.shapes import input_shapes


def decompose(
    model: Annotated[Path, typer.Argument(help="A model's file.")],
    to: Annotated[str, typer.Option(help="qdq, integer, or fused for the model as it is written.")] = "qdq",
    shape: Annotated[
        list[str] | None, typer.Option(help="An input's, as arg0=1,224,224,3; may be repeated. Default: as declared.")
    ] = None,
) -> None:
    """Prints a model with its quantized ops expanded."""
    decomposed = forms.decompose(model, to)
    print(decomposed.text(input_shapes(decomposed.inputs, shape) if shape else None))
