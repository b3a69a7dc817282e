"""The arguments that several commands take."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from kgen.errors import KgenError, ModelError
from kgen.ir.op import Op
from kgen.ops.library import load_op, load_ops
from kgen.spec.search import SUFFIXES, is_path, list_specs
from kgen.tuning.cases import Case, model_cases
from kgen.tuning.shapes import each_bucket, parse_settings, shapes_for

_MODEL_SUFFIXES = (".onnx", ".mlir", ".mlirbc", ".stablehlo")

Shapes = Annotated[
    list[str] | None,
    typer.Option(
        "--shape",
        help="Such as M=1,N=4096,K=4096 or M=1..512; may be repeated. Other axes take usual sizes. "
        "For a model, an input's or a dimension's, such as x=1,3,224,224 or seq=128. "
        "For a language model, such as tokens=1,sequences=8,past=500.",
    ),
]
ModelShapes = Annotated[
    list[str] | None, typer.Option("--shape", help="An input's, as x=1,3,224,224, or a dimension's; may be repeated.")
]
Inputs = Annotated[Path | None, typer.Option(help="A model's inputs, in a .npz or .npy file. Default: random ones.")]
Target = Annotated[str, typer.Option(help="c, cuda, or one instruction set, such as c:avx2.")]
XType = Annotated[str | None, typer.Option("--dtype", help="The type of x, for an op that takes several.")]
KvCache = Annotated[str, typer.Option(help="For a language model: a float type or a format.")]
A8 = Annotated[bool, typer.Option("--a8/--no-a8", help="For a language model: quantize activations to 8 bits.")]


def language_models(names: list[str], shapes: list[str] | None) -> tuple[list[str], list[str]]:
    """Those that are whole language models, and those that are anything else.

    A GGUF file is also its matrices. The shapes say which is meant, and with none a whole model is both.
    """
    if not any(name.lower().endswith(".gguf") or is_checkpoint(name) for name in names):
        return [], names
    from kgen.llm.stored_model import open_stored
    from kgen.tuning.language_runs import PASS_SIZES

    found, others = list[str](), list[str]()
    is_pass = any(size in text for text in shapes or () for size in PASS_SIZES)
    for name in names:
        if not name.lower().endswith(".gguf"):
            (found if is_checkpoint(name) else others).append(name)
        elif is_pass or is_checkpoint(name):
            found.append(name)
        else:
            others.append(name)
            with suppress(ModelError):
                if not shapes and os.path.exists(name) and open_stored(name):
                    found.append(name)
    return found, others


def is_checkpoint(name: str) -> bool:
    """Whether it is a folder with a config.json, or can only be a name on the hub."""
    if os.path.exists(name) or name.lower().endswith((*SUFFIXES, *_MODEL_SUFFIXES)):
        return os.path.isfile(os.path.join(name, "config.json"))
    parts = name.split("/")
    is_named = len(parts) > 2 if name.lower().endswith(".gguf") else len(parts) == 2
    return is_named and bool(parts[0]) and "(" not in name and not os.path.exists(os.path.expanduser(parts[0]))


def are_models(names: list[str] | None, *model_options: object) -> bool:
    """Whether a command was given whole models, and not ops. `model_options` are those that only a model takes."""
    kinds = {name.lower().endswith(_MODEL_SUFFIXES) for name in names or [""]}
    if len(kinds) > 1:
        raise KgenError("models and ops take different shapes, so name them in commands of their own")
    if kinds == {False} and any(model_options):
        raise KgenError(f"--inputs and --draw are for a model, whose file ends in {', '.join(_MODEL_SUFFIXES)}")
    return kinds.pop()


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
    given = [parse_settings(text) for text in each_bucket(shapes or ())]
    return [Case(op, shapes_for(op, given)) for op in ops]


def named_cases(names: list[str], shapes: list[str] | None) -> list[Case]:
    """Ops as `named_ops` finds them, and then the matrices of GGUF files."""
    models = [name for name in dict.fromkeys(names) if name.lower().endswith(".gguf")]
    cases = op_cases(named_ops([name for name in names if name not in models]), shapes)
    for path in models:
        found, left_out = model_cases(path, [parse_settings(text) for text in each_bucket(shapes or ())])
        cases += found
        for reason in left_out:
            print(f"Skipped: {reason}")
    return cases
