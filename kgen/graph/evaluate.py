"""What a graph means, node by node in NumPy: the oracle for every pass and every target."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kgen.formats.definition import dequantize
from kgen.graph.attention import attention_value
from kgen.graph.elementwise import F32, FUNCTIONS, ROUNDINGS, is_float, limits
from kgen.graph.ir import Graph, Node, ordered
from kgen.graph.passes.qdq import to_qdq
from kgen.graph.rows import rotated, turned
from kgen.ir.dims import Symbolic, shape_of, size_of
from kgen.reference.evaluate import check_indices
from kgen.reference.quick_blocks import quick_blocks
from kgen.reference.rows import first_places, turns

Sizes = Mapping[str, int]


def evaluate(graph: Graph, inputs: Mapping[str, np.ndarray], sizes: Sizes | None = None) -> dict[str, np.ndarray]:
    """The outputs by name. `sizes` gives the symbolic dimensions, which otherwise come from the inputs' shapes."""
    graph = to_qdq(graph)
    given = {node: np.asarray(inputs[name]) for name, node in graph.inputs.items()}
    if sizes is None:
        sizes = {str(d): n for node, array in given.items() for d, n in zip(node.shape, array.shape, strict=True)}
    for name in graph.counts:
        sizes = {**sizes, name: int(values_of([graph.outputs[name]], given, sizes)[0])}
    outputs = {name: node for name, node in graph.outputs.items() if name not in graph.counts}
    return dict(zip(outputs, values_of(list(outputs.values()), given, sizes), strict=True))


def values_of(results: Sequence[Node], given: Mapping[Node, np.ndarray], sizes: Sizes) -> list[np.ndarray]:
    """Computes `results` from the values of any nodes before them."""
    order = ordered(results, given.__contains__)
    last_use = {source: node for node in order for source in node.inputs}
    values, kept = dict(given), set(results)
    for node in order:
        values[node] = compute(node, [values[source] for source in node.inputs], sizes)
        for source in set(node.inputs) - kept:
            if last_use[source] is node:
                del values[source]
    return [values[node] for node in results]


def bound(setting: Any, sizes: Sizes) -> Any:
    """An attribute with numbers for its symbolic sizes."""
    if isinstance(setting, tuple):
        return tuple(bound(item, sizes) for item in setting)
    return size_of(setting, sizes) if isinstance(setting, Symbolic) else setting


def compute(node: Node, operands: Sequence[np.ndarray], sizes: Sizes) -> np.ndarray:
    """One node. Float sums are taken in float64, and narrow floats compute in float32; both round once."""
    attrs = {key: bound(setting, sizes) for key, setting in node.attrs.items()}
    shape = shape_of(node.shape, sizes)
    with np.errstate(all="ignore"):
        result = _looped(operands, attrs, sizes) if node.op == "loop" else move(node.op, operands, attrs, shape)
        if result is None and node.op == "bitcast":
            result = operands[0].view(node.dtype)
        if result is None:
            widened = [x.astype(F32) if is_float(x.dtype) and x.itemsize < 4 else x for x in operands]
            result = _calculate(node, widened, attrs, shape)
        return np.asarray(result).astype(node.dtype, copy=False).reshape(shape)


def move(op: str, operands: Sequence[np.ndarray], attrs: Mapping[str, Any], shape: tuple[int, ...]) -> Any:
    """The result of an op that only places elements; None for any other op."""
    match op:
        case "constant":
            return attrs["value"]
        case "weights":
            return attrs["weights"].values()
        case "sizes":
            return np.array(attrs["values"]).reshape(shape)
        case "iota":
            return np.arange(shape[0])
        case "reshape":
            return operands[0].reshape(shape)
        case "transpose":
            return operands[0].transpose(attrs["order"])
        case "broadcast":
            return np.broadcast_to(operands[0], shape)
        case "slice":
            ahead = operands[0][tuple(map(slice, attrs["starts"], itertools.repeat(None), attrs["steps"]))]
            return ahead[tuple(map(slice, shape))]
        case "concat":
            return np.concatenate(operands, attrs["axis"])
        case "pad":
            return _padded(operands[0], operands[1], attrs["padding"], [gap + 1 for gap in attrs["holes"]])
        case "gather" | "shared_rows":
            table, indices = operands
            check_indices("a gather", indices, table.shape[attrs["axis"]])
            return np.take(table, indices, attrs["axis"])
        case "scatter":
            return _scattered(attrs["reduction"], *operands)
        case "decode":
            fmt, rows = attrs["format"], math.prod(shape[:-1])
            pairs = zip(fmt.parts, operands, strict=True)
            return dequantize(fmt, {part.key: array.reshape(rows, array.shape[-1]) for part, array in pairs})
        case "top_k" | "arg_top_k":
            places = first_places(operands[0], shape[-1], attrs["largest"])
            return places if op == "arg_top_k" else np.take_along_axis(operands[0], places, -1)
    return None


def _looped(operands: Sequence[np.ndarray], attrs: Mapping[str, Any], sizes: Sizes) -> np.ndarray:
    body, number, stack = attrs["body"], attrs["result"], []
    carried, others = list(operands[: body.carried]), operands[body.carried :]
    for step in range(attrs["count"]):
        inputs = [*carried, *(x[step, ...] for x in others[: body.sliced]), *others[body.sliced :]]
        results = list(evaluate(body.graph, dict(zip(body.graph.inputs, inputs, strict=True)), sizes).values())
        carried = results[: body.carried]
        stack += [results[number]] * (number >= body.carried)
    return carried[number] if number < body.carried else np.array(stack)


def _scattered(reduction: str | None, updates: np.ndarray, indices: np.ndarray, table: np.ndarray) -> np.ndarray:
    check_indices("a scatter", indices, len(table))
    result, rows = table.copy(), updates.reshape(indices.size, *table.shape[1:])
    for turn in turns(places := indices.ravel() % max(len(table), 1)):
        result[places[turn]] = FUNCTIONS[reduction](result[places[turn]], rows[turn]) if reduction else rows[turn]
    return result


def _exact(x: np.ndarray) -> np.ndarray:
    return x.astype(np.float64 if is_float(x.dtype) else np.int64)


def _calculate(node: Node, operands: Sequence[np.ndarray], attrs: Mapping[str, Any], shape: tuple[int, ...]) -> Any:
    x = operands[0]
    match node.op:
        case "cast":
            return x
        case "quantize":
            return _quantize(x.astype(F32) / operands[1], operands[2], attrs)
        case "center":
            return _exact(x) - operands[1]
        case "dequantize":
            return (x - operands[2] if is_float(x.dtype) else x.astype(np.int64) - operands[2]).astype(F32) * operands[
                1
            ]
        case "dynamic_scale" | "dynamic_zero_point":
            low, high = np.fmin.reduce(x, None, initial=0), np.fmax.reduce(x, None, initial=0)
            scale = (high - low) / np.float32(255) or np.float32(1)
            return scale if node.op == "dynamic_scale" else np.rint(np.clip(np.nan_to_num(-low / scale), 0, 255))
        case "dot":
            return np.einsum(attrs["formula"], _exact(x), _exact(operands[1]), optimize=True)
        case "experts":
            return _experts(_exact(x), operands[1], operands[2], shape)
        case "attention":
            return attention_value(operands, attrs)
        case "encode":
            return quick_blocks(attrs["format"], x)[attrs["format"].parts[attrs["part"]].key]
        case "rope":
            return turned(_exact(x), operands[1], operands[2], attrs["interleaved"])
        case "hadamard":
            return rotated(_exact(x), attrs["block"])
        case "conv":
            return _convolve(_exact(x), _exact(operands[1]), attrs, shape)
        case "pool":
            return _pool(x.astype(np.float64), attrs, shape)
        case "reduce":
            return _reduce(attrs["kind"], _exact(x), attrs["axes"], x.dtype)
        case "softmax":
            x = _exact(x) - _reduce("max", x, attrs["axes"], x.dtype)
            ties, rest = (np.where(part, np.exp(x), 0).sum(attrs["axes"], keepdims=True) for part in (~(x < 0), x < 0))
            x = x - np.log1p(ties - 1 + rest)
            return np.exp(x) if attrs["kind"] == "softmax" else x
        case "norm":
            x = _exact(x)
            if attrs["kind"] == "layer":
                x = x - _reduce("mean", x, attrs["axes"], x.dtype)
            return x / np.sqrt(_reduce("mean", x * x, attrs["axes"], x.dtype) + attrs["epsilon"])
    return FUNCTIONS[node.op](*operands)


def _experts(x: np.ndarray, w: np.ndarray, ids: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    check_indices("the ids of experts", ids, len(w), wraps=False)
    rows, y = np.broadcast_to(x if x.ndim == 3 else x[:, None], (*ids.shape, x.shape[-1])), np.zeros(shape)
    for expert in np.unique(ids):
        y[ids == expert] = rows[ids == expert] @ _exact(w[expert]).T
    return y


def _quantize(steps: np.ndarray, zero_point: np.ndarray, attrs: Mapping[str, Any]) -> np.ndarray:
    low, high, rounded = attrs["low"], attrs["high"], ROUNDINGS[attrs["rounding"]]
    if is_float(zero_point.dtype):
        return np.clip(steps + zero_point, low, high) if attrs["saturate"] else steps + zero_point
    steps = np.where(np.isnan(steps), np.float32(0), steps)
    if attrs["zero_point_first"]:
        return np.clip(rounded(steps + zero_point.astype(F32)).astype(np.float64), low, high)
    return np.clip(rounded(steps).astype(np.float64) + zero_point, low, high)


def _reduce(kind: str, x: np.ndarray, axes: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    if kind in ("sum", "mean"):
        total = x.sum(axes, keepdims=True)
        return total if kind == "sum" else total / np.prod([x.shape[axis] for axis in axes])
    low, high = (-np.inf, np.inf) if is_float(dtype) else limits(dtype)
    return x.max(axes, keepdims=True, initial=low) if kind == "max" else x.min(axes, keepdims=True, initial=high)


def _padded(x: np.ndarray, fill: Any, padding: Sequence[tuple[int, int]], spacing: Sequence[int]) -> np.ndarray:
    inside, kept, shape = [], [], []
    for size, (before, after), step in zip(x.shape, padding, spacing, strict=True):
        end = max(before, 0) + max((size - 1) * step + 1, 0)
        inside.append(slice(max(before, 0), end, step))
        kept.append(slice(max(-before, 0), max(end + after, 0)))
        shape.append(end + max(after, 0))
    result = np.full(shape, fill, x.dtype)
    result[tuple(inside)] = x
    return result[tuple(kept)]


def _taps(
    x: np.ndarray, fill: float, window: Sequence[int], attrs: Mapping[str, Any], shape: tuple[int, ...]
) -> Iterator[tuple[tuple[int, ...], np.ndarray]]:
    """For each place in the window, what it covers for every output position."""
    spacing = attrs.get("input_dilation", (1,) * len(window))
    x = _padded(x, fill, [(0, 0), *attrs["padding"], (0, 0)], [1, *spacing, 1])
    for tap in np.ndindex(*window):
        axes = zip(tap, attrs["dilation"], attrs["stride"], shape[1:-1], strict=True)
        yield tap, x[(slice(None), *(slice(at * gap, at * gap + count * step, step) for at, gap, step, count in axes))]


def _convolve(x: np.ndarray, w: np.ndarray, attrs: Mapping[str, Any], shape: tuple[int, ...]) -> np.ndarray:
    groups, rows = attrs["groups"], int(np.prod(shape[:-1]))
    w = w.reshape(groups, len(w) // groups, *w.shape[1:])
    by_tap = np.moveaxis(w, (0, 1), (-3, -1))  # [..., group, input, output]
    total = np.zeros((groups, rows, w.shape[1]), x.dtype)
    for tap, covered in _taps(x, 0, w.shape[2:-1], attrs, shape):
        total += covered.reshape(rows, groups, w.shape[-1]).swapaxes(0, 1) @ by_tap[tap]
    return total.swapaxes(0, 1)


def _pool(x: np.ndarray, attrs: Mapping[str, Any], shape: tuple[int, ...]) -> np.ndarray:
    def over_windows(x: np.ndarray, fill: float, start: float, join: np.ufunc) -> np.ndarray:
        total = np.full(shape, start)
        for _, covered in _taps(x, fill, attrs["window"], attrs, shape):
            total = join(total, covered)
        return total

    if attrs["kind"] == "max":
        return over_windows(x, -np.inf, -np.inf, np.maximum)
    total = over_windows(x, 0, 0.0, np.add)
    if attrs["kind"] == "sum":
        return total
    return total / over_windows(np.ones_like(x), attrs["count_padding"], 0.0, np.add)
