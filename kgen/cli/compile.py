"""`kgen compile`."""

from pathlib import Path
from typing import Annotated

import typer

from kgen.cli.options import ModelShapes, Target
from kgen.cli.terminal import plain, size
from kgen.emitters.target import target_named
from kgen.graph.headers import write_header
from kgen.graph.headers.interface import usable_name
from kgen.graph.model import _about, open_source
from kgen.graph.shapes import open_shapes

_LARGE_BYTES = 32 << 20


def compile(
    model: Annotated[Path, typer.Argument(help="A model's file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write to.")] = Path("generated"),
    name: Annotated[str | None, typer.Option(help="Of the files, and of NAME_run. Default: the model file's.")] = None,
    target: Target = "c",
    shape: ModelShapes = None,
    arch: Annotated[str | None, typer.Option(help="For cuda. Default: sm_80, which later GPUs run too.")] = None,
    separate_weights: Annotated[
        bool, typer.Option("--separate-weights", help="Put the weights in NAME.weights, which a run is handed.")
    ] = False,
) -> None:
    """Writes a model as one self-contained header."""
    with _about(str(model)):
        source = open_source(model)
        shapes, ranges = open_shapes(source.inputs, shape or [])
        name = usable_name(model.stem) if name is None else name
        paths = write_header(
            source, shapes, output, name, target=target, arch=arch, weights_apart=separate_weights, ranges=ranges
        )
    for key, sizes in shapes.items():
        print(f"Input {plain(key)}: {source.inputs[key].dtype.name}{plain(str(list(sizes)))}")
    for path in paths:
        print(f"Wrote {plain(str(path))} ({size(path.stat().st_size)})")
    if paths[0].stat().st_size > _LARGE_BYTES:
        is_for_several = ":" not in target and len(target_named(target).runs) > 1
        fewer = ", or one instruction set, as in --target c:avx2" if is_for_several else ""
        print(f"For a smaller header that builds sooner, add --separate-weights{fewer}")
