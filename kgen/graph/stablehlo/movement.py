"""Constants, and the ops that move elements to places that are known in advance."""

from collections.abc import Sequence

import numpy as np

from kgen.errors import ModelError
from kgen.graph import ops
from kgen.graph.elementwise import I32
from kgen.graph.ir import Node, ordered
from kgen.graph.stablehlo.call import StablehloCall, codes, converted, converts
from kgen.graph.stablehlo.types import UnsupportedStablehlo
from kgen.ir import dims
from kgen.ir.dims import Dim, NeedsSizes, Shape, Symbolic, fixed


def _shape(call: StablehloCall) -> Shape:
    """Of the result. The ops whose names start with dynamic_ take it as their last operand."""
    if call.op.startswith("dynamic_"):
        return tuple(call.sizes(len(call.operands) - 1))
    return tuple(size or 0 for size in call.result.shape)


@converts("constant")
def _constant(call: StablehloCall) -> Node:
    value, grid = call.attributes["value"], call.result.quantized
    if not isinstance(value, np.ndarray):
        raise UnsupportedStablehlo("only dense<...> constants are supported, not resources or sparse ones")
    is_splat = value.size > 1 and not any(value.strides)
    # Unsigned codes are written as signed integers of their width.
    elements = np.asarray(value.flat[0] if is_splat else value).astype(call.result.element, copy=False)
    stored = ops.constant(elements, call.result.dtype)
    if is_splat and grid and grid.axis is not None:
        return ops.bitcast(ops.broadcast(stored, value.shape), stored.dtype, grid)
    return ops.broadcast(call.typed(stored), value.shape)


@converts("iota", "dynamic_iota")
def _iota(call: StablehloCall) -> Node:
    shape = _shape(call)
    return ops.broadcast(converted(ops.counting(shape, call.attributes["iota_dimension"], I32), call.result), shape)


@converts("get_dimension_size")
def _size(call: StablehloCall) -> Node:
    return ops.sizes(call[0].shape[call.attributes["dimension"]], I32)


@converts("optimization_barrier", "custom_call @Sharding", "sdy.sharding_constraint")
def _identity(call: StablehloCall) -> Sequence[Node]:
    return call.operands


@converts("custom_call @shape_assertion")
def _assertion(call: StablehloCall) -> Sequence[Node]:
    """JAX's check that the inputs' shapes are among those that it exported the program for."""
    if call.known(call[0]).all():
        return []
    if any(node.op == "sizes" for node in ordered([call[0]])):
        raise NeedsSizes("an assertion needs the sizes")
    message = call.attributes.get("error_message", "the shapes of the inputs do not fit the program")
    for index in range(1, len(call.operands)):
        message = message.replace(f"{{{index - 1}}}", str(call.sizes(index)[0]))
    raise ModelError(message)


@converts("reshape", "dynamic_reshape")
def _reshape(call: StablehloCall) -> Node:
    return call.typed(ops.reshape(call[0], _shape(call)))


@converts("transpose")
def _transpose(call: StablehloCall) -> Node:
    return ops.transpose(call[0], call.attributes["permutation"])


@converts("broadcast_in_dim", "dynamic_broadcast_in_dim")
def _broadcast(call: StablehloCall) -> Node:
    shape, places, grid = _shape(call), call.attributes["broadcast_dimensions"], call.result.quantized
    is_per_axis = grid and grid.axis is not None
    x = codes(call[0]) if is_per_axis else call[0]
    sizes = dict(zip(places, x.shape, strict=True))
    x = ops.transpose(x, sorted(range(x.rank), key=places.__getitem__))
    x = ops.broadcast(ops.reshape(x, [sizes.get(axis, 1) for axis in range(len(shape))]), shape)
    ops.require(all(map(dims.same, x.shape, shape)), f"{call[0].type} does not broadcast to {list(shape)}")
    return ops.bitcast(x, x.dtype, grid) if is_per_axis else x


def _sliced(x: Node, starts: Sequence[Dim], limits: Sequence[Dim], steps: Sequence[int]) -> Node:
    ops.require(all(step > 0 for step in steps), "strides must be positive")
    counts = [(limit - start + step - 1) // step for start, limit, step in zip(starts, limits, steps, strict=True)]
    return ops.strided(x, starts, steps, counts)


@converts("slice")
def _slice(call: StablehloCall) -> Node:
    return _sliced(call[0], *(call.attributes[name] for name in ("start_indices", "limit_indices", "strides")))


@converts("real_dynamic_slice")
def _sized_slice(call: StablehloCall) -> Node:
    return _sliced(call[0], call.sizes(1), call.sizes(2), [fixed(step) for step in call.sizes(3)])


def reversed_along(x: Node, axes: Sequence[int]) -> Node:
    for axis in axes:
        if x.shape[axis] not in (0, 1):
            x = ops.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@converts("reverse")
def _reverse(call: StablehloCall) -> Node:
    return reversed_along(call[0], call.attributes["dimensions"])


@converts("concatenate")
def _concatenate(call: StablehloCall) -> Node:
    return ops.concat(call.operands, call.attributes["dimension"])


@converts("pad", "dynamic_pad")
def _pad(call: StablehloCall) -> Node:
    names = ("edge_padding_low", "edge_padding_high", "interior_padding")
    before, after, holes = (call.attributes[n] if call.op == "pad" else call.sizes(i) for i, n in enumerate(names, 2))
    for amount in (*before, *after):
        if isinstance(amount, Symbolic):
            dims.assume(amount, ">=")
    return ops.pad(call[0], call[1], list(zip(before, after, strict=True)), list(map(fixed, holes)))
