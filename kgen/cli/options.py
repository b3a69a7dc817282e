"""The arguments that several commands take."""

import os
from typing import Annotated, Any

import typer

from kgen.spec.library import load_op, load_ops
from kgen.spec.op import Op
from kgen.spec.search import is_path, list_specs
from kgen.tuning.cases import Case, model_cases
from kgen.tuning.nests import parse_nest_shape, usual_shape
from kgen.tuning.shapes import each_bucket, parse_sizes, shapes_for

Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape", help="Such as M=1,N=4096,K=4096 or M=1..512; may be repeated. Other axes take usual sizes."
    ),
]
Target = Annotated[str, typer.Option(help="c, cuda, or one instruction set, such as c:avx2.")]
XType = Annotated[str | None, typer.Option("--dtype", help="The type of x, for an op that takes several.")]


def named_ops(names: list[str]) -> list[Op]:
    """Ops by name, or by the path of a spec or a folder of them. A format stands for its standard ops."""
    ops: list[Op] = []
    for name in names:
        if name in (formats := list_specs("format")):
            ops += load_ops(formats[name])
        elif is_path(name) or os.path.isdir(name):
            ops += load_ops(name)
        else:
            ops.append(load_op(name))
    return list(dict.fromkeys(ops))


def op_cases(ops: list[Op], shapes: list[str] | None) -> list[Case]:
    shapes = each_bucket(shapes or ())

    def shapes_of(op: Op) -> list[Any]:
        if op.is_nest:
            return list(dict.fromkeys(parse_nest_shape(op, text) for text in shapes or ())) or [usual_shape(op)]
        return shapes_for(op, [parse_sizes(text) for text in shapes or ()])

    return [Case(op, shapes_of(op)) for op in ops]


def named_cases(names: list[str], shapes: list[str] | None) -> list[Case]:
    """Ops as `named_ops` finds them, and then the matrices of GGUF files."""
    models = [name for name in dict.fromkeys(names) if name.lower().endswith(".gguf")]
    cases = op_cases(named_ops([name for name in names if name not in models]), shapes)
    for path in models:
        found, left_out = model_cases(path, [parse_sizes(text) for text in each_bucket(shapes or ())])
        cases += found
        for reason in left_out:
            print(f"Skipped: {reason}")
    return cases
