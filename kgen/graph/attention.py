"""The node that `ops.attention` and `ops.paged_attention` make: the op that it stands for, and its value."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from kgen.errors import ModelError, SpecError, TensorError
from kgen.graph.ir import Node
from kgen.ir.attributes import read_attributes
from kgen.ir.binding import output_shapes
from kgen.ir.op import Layout, Op
from kgen.ops.assembly import assemble
from kgen.ops.schema import OpSpec
from kgen.reference.cases import run_reference
from kgen.spec.dtypes import BY_NUMPY, F32
from kgen.spec.format import Format

SETTINGS = ("causal", "window", "scale", "softcap")  # the attributes that go to `prepare`


def attention_node(
    given: Mapping[str, Node | None], layouts: Mapping[str, Layout], a8: bool = False, **settings: Any
) -> Node:
    """The inputs are the op's `kernel_slots`, so a cache in a format gives its arrays."""
    nodes = {name: node for name, node in given.items() if node is not None}
    for name, node in nodes.items():
        if node.dtype not in BY_NUMPY or node.quantized:
            raise ModelError(f"attention cannot take {name} as {node.type}")
    formats = {name: node["format"] for name, node in list(nodes.items())[1:3] if node.op == "decode"}
    tensors = tuple((name, formats.get(name) or BY_NUMPY[n.dtype].name, layouts[name]) for name, n in nodes.items())
    try:
        op = _op(tensors, a8 and list(nodes)[1] in formats)
        shapes = output_shapes(op, {name: node.shape for name, node in nodes.items()}, read_attributes(op, settings))
    except (SpecError, TensorError) as error:
        raise ModelError(f"attention: {error}") from None
    inputs = tuple(part for name, node in nodes.items() for part in (node.inputs if name in formats else [node]))
    return Node("attention", inputs, nodes["q"].dtype, shapes["y"], {"op": op, **settings})


@lru_cache(maxsize=256)
def _op(tensors: tuple[tuple[str, Format | str, Layout], ...], a8: bool) -> Op:
    formats = {name: held for name, held, _ in tensors if isinstance(held, Format)}
    inputs: dict[str, dict[str, Any]] = {
        name: {"layout": list(layout), **({"format": name} if name in formats else {"dtype": held})}
        for name, held, layout in tensors
    }
    output = {"dtype": inputs["q"]["dtype"], "layout": [*inputs["q"]["layout"][:-1], "Dv"]}
    inputs["q"] |= {"compute": "i8"} if a8 else {}
    spec = OpSpec.model_validate({"op": "attention", "kind": "attention", "inputs": inputs, "output": {"y": output}})
    return assemble(spec, spec.op, formats)


def attention_value(operands: Sequence[np.ndarray], attrs: Mapping[str, Any]) -> np.ndarray:
    """Narrow floats come widened."""
    op, given = attrs["op"].with_dtypes({"y": F32}), iter(operands)
    arrays: dict[str, Any] = {}
    for tensor in op.inputs:
        arrays[tensor.name] = {part.key: next(given) for part in tensor.format.parts} if tensor.format else next(given)
    attributes = read_attributes(op, {name: attrs[name] for name in SETTINGS if name in attrs})
    return run_reference(op, arrays, attributes)["y"]
