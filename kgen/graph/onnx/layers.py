"""ONNX's matrix products, convolutions and pools."""

from collections.abc import Sequence
from string import ascii_letters

from kgen.graph import ops
from kgen.graph.elementwise import is_float
from kgen.graph.ir import Node
from kgen.graph.onnx.call import OnnxCall, UnsupportedOnnx, converts
from kgen.graph.ops import apply
from kgen.ir import dims
from kgen.ir.dims import Dim, fixed, volume

_BATCHES = "".join(letter for letter in ascii_letters if letter not in "kmn")


def matmul(a: Node, b: Node) -> Node:
    """As NumPy's. A batch axis of size 1 against a longer one is dropped, so nothing is copied to broadcast it."""
    ops.require(a.rank and b.rank and a.dtype == b.dtype, f"{a.type} and {b.type} cannot be multiplied")
    batch = ops.broadcast_shape(a.shape[:-2], b.shape[:-2])
    letters = _BATCHES[: len(batch)]

    def operand(x: Node, matrix: str) -> tuple[Node, str]:
        outer = x.shape[:-2]
        kept = [axis for axis in range(-len(outer), 0) if outer[axis] != 1 or batch[axis] == 1]
        x = ops.reshape(x, (*(outer[axis] for axis in kept), *x.shape[-2:]))
        return x, "".join(letters[axis] for axis in kept) + matrix

    out = letters + "m" * (a.rank > 1) + "n" * (b.rank > 1)
    (a, left), (b, right) = operand(a, "mk" if a.rank > 1 else "k"), operand(b, "kn" if b.rank > 1 else "k")
    return ops.dot(a, b, f"{left},{right}->{out}")


@converts("MatMul")
def _matmul(call: OnnxCall) -> Node:
    return matmul(call[0], call[1])


@converts("Gemm")
def _gemm(call: OnnxCall) -> Node:
    ops.require(call[0].dtype == call[1].dtype, f"{call[0].type} and {call[1].type} cannot be multiplied")
    rows = _BATCHES[: call[0].rank - 1]
    left = f"{rows[:-1]}k{rows[-1:]}" if call.get("transA", 0) else f"{rows}k"
    right = "nk" if call.get("transB", 0) else "kn"
    y, bias = ops.dot(call[0], call[1], f"{left},{right}->{rows}n"), call.optional(2)
    alpha, beta = call.get("alpha", 1), call.get("beta", 1)
    if not is_float(y.dtype) and (alpha % 1 or (bias and beta % 1)):
        raise UnsupportedOnnx(f"with {y.dtype.name}, alpha and beta must be whole numbers")
    if alpha == beta == 1:
        return apply("add", y, bias) if bias else y
    y = _times(y, alpha)
    return ops.narrowed(apply("add", y, _times(bias, beta)) if bias and beta else y, call[0].dtype)


def _times(x: Node, factor: float) -> Node:
    return ops.widened(x) if factor == 1 else apply("mul", ops.widened(x), factor)


def _without_repeats(x: Node, term: str) -> tuple[Node, str]:
    """Takes the diagonal of each two axes that have one letter."""
    while repeated := next((letter for letter in term if term.count(letter) > 1), None):
        pair = term.index(repeated), term.rindex(repeated)
        others, size = [axis for axis in range(x.rank) if axis not in pair], fixed(x.shape[pair[0]])
        ops.require(dims.same(x.shape[pair[1]], size), f"{x.type} has no diagonal for {term}")
        flat = ops.reshape(ops.transpose(x, [*others, *pair]), [*(x.shape[axis] for axis in others), size * size])
        x, term = ops.narrow(flat, len(others), 0, size, size + 1), "".join(term[axis] for axis in others) + repeated
    return x, term


@converts("Einsum")
def _einsum(call: OnnxCall) -> Node:
    sources, arrow, out = call.get("equation").replace(" ", "").partition("->")
    spare = "".join(letter for letter in ascii_letters if letter not in sources)
    operands = call.operands
    counts = [
        x.rank - len(term) + 3 if "..." in term else 0 for x, term in zip(operands, sources.split(","), strict=True)
    ]
    batch = spare[: max(counts)]
    terms = [term.replace("...", batch[len(batch) - n :]) for term, n in zip(sources.split(","), counts, strict=True)]
    lone = "".join(sorted(letter for letter in sources if letter.isalpha() and sources.count(letter) == 1))
    out = out.replace("...", batch) if arrow else batch + lone
    if len(operands) > 2 or any(letter not in out for letter in lone):  # a partial sum would be stored
        operands = list(map(ops.widened, operands))
    for index, (x, term) in enumerate(zip(operands, terms, strict=True)):
        operands[index], terms[index] = _without_repeats(x, term)
    axes = [pair for x, term in zip(operands, terms, strict=True) for pair in zip(term, x.shape, strict=True)]
    long = {letter for letter, size in axes if size != 1}
    for index, x in enumerate(operands):
        # An axis of size 1 broadcasts against a longer one, as it does once it is dropped.
        kept = [(letter, n) for letter, n in zip(terms[index], x.shape, strict=True) if n != 1 or letter not in long]
        operands[index], terms[index] = ops.reshape(x, [n for _, n in kept]), "".join(letter for letter, _ in kept)
    for index, (x, term) in enumerate(zip(operands, terms, strict=True)):
        others = out + "".join(terms[:index] + terms[index + 1 :])
        if summed := [axis for axis, letter in enumerate(term) if letter not in others]:
            shape = [size for axis, size in enumerate(x.shape) if axis not in summed]
            operands[index] = ops.reshape(ops.reduce("sum", x, summed), shape)
            terms[index] = "".join(letter for letter in term if letter in others)
    x, term = operands[0], terms[0]
    for index in range(1, len(terms)):
        needed = out + "".join(terms[index + 1 :])
        joined = "".join(letter for letter in dict.fromkeys(term + terms[index]) if letter in needed)
        x, term = ops.dot(x, operands[index], f"{term},{terms[index]}->{joined}"), joined
    return ops.transpose(ops.narrowed(x, call[0].dtype), [term.index(letter) for letter in out])


def channels_last(x: Node) -> Node:
    return ops.transpose(x, (0, *range(2, x.rank), 1))


def channels_first(x: Node) -> Node:
    return ops.transpose(x, (0, x.rank - 1, *range(1, x.rank - 1)))


def per_channel(values: Node, rank: int) -> Node:
    """A vector laid along axis 1."""
    return ops.reshape(values, ops.put((1,) * rank, 1, volume(values.shape)))


def _geometry(call: OnnxCall, window: Sequence[Dim]) -> tuple[list[int], list[int], list[Dim]]:
    """The strides, the dilations, and how far the window reaches."""
    stride, dilation = (call.get(key, [1] * len(window)) for key in ("strides", "dilations"))
    ops.require(min(stride + dilation) > 0, "strides and dilations must be positive")
    return stride, dilation, [(size - 1) * gap + 1 for size, gap in zip(window, dilation, strict=True)]


def _halves(total: Dim, spare_last: bool) -> tuple[Dim, Dim]:
    return (total // 2, total - total // 2) if spare_last else (total - total // 2, total // 2)


def _auto_pad(call: OnnxCall) -> str:
    mode = call.choice("auto_pad", ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER", ""), "NOTSET") or "NOTSET"
    if mode != "NOTSET":
        call.ignore("pads")
    return mode


def _padding(call: OnnxCall, stride: Sequence[int], reach: Sequence[Dim]) -> list[tuple[Dim, Dim]]:
    mode, count = _auto_pad(call), len(stride)
    if mode.startswith("SAME"):
        axes = zip(call[0].shape[2:], stride, reach, strict=True)
        totals = (dims.greatest(0, (size - 1) // step * step + width - size) for size, step, width in axes)
        return [_halves(total, mode == "SAME_UPPER") for total in totals]
    amounts = [0] * 2 * count if mode == "VALID" else call.get("pads", [0] * 2 * count)
    return list(zip(amounts[:count], amounts[count:], strict=True))


def _finish_conv(call: OnnxCall, y: Node) -> Node:
    ops.require(call[0].dtype == call[1].dtype, f"{call[0].type} cannot be convolved with {call[1].type}")
    window = call[1].shape[2:]
    ops.require(
        dims.same_shape(call.get("kernel_shape", window), window),
        f"kernel_shape does not fit the weights, {call[1].type}",
    )
    ops.require(0 not in y.shape[1:-1] or 0 in call[0].shape, f"the window is larger than {call[0].type}")
    y = channels_first(y)
    if (bias := call.optional(2)) is None:
        return y
    ops.require(dims.same_shape(bias.shape, y.shape[1:2]), f"the bias is {bias.type} for {y.shape[1]} channels")
    return apply("add", y, per_channel(bias, y.rank))


@converts("Conv")
def _conv(call: OnnxCall) -> Node:
    stride, dilation, reach = _geometry(call, call[1].shape[2:])
    x, w = channels_last(call[0]), channels_last(call[1])
    return _finish_conv(call, ops.conv(x, w, stride, _padding(call, stride, reach), dilation, call.get("group", 1)))


@converts("ConvTranspose")
def _conv_transpose(call: OnnxCall) -> Node:
    x, w, groups = call[0], call[1], call.get("group", 1)
    (inputs, outputs, *window), count = w.shape, w.rank - 2
    stride, dilation, reach = _geometry(call, window)
    extra, mode = call.get("output_padding", [0] * count), _auto_pad(call)
    if "output_shape" in call.attributes or mode.startswith("SAME"):
        call.ignore("pads")
        wanted = call.get("output_shape", [size * step for size, step in zip(x.shape[2:], stride, strict=True)])
        axes = zip(x.shape[2:], stride, reach, extra, wanted[-count:], strict=True)
        totals = [(size - 1) * step + width + more - length for size, step, width, more, length in axes]
        cuts = [_halves(n, mode == "SAME_UPPER") if dims.assume(n, ">=") else (0, n) for n in totals]
    else:
        cuts = _padding(call, stride, reach)
    padding = [(n - 1 - cut[0], n - 1 - cut[1] + more) for n, cut, more in zip(reach, cuts, extra, strict=True)]
    flipped = ops.strided(w, (0, 0, *(size - 1 for size in window)), (1, 1, *(-1,) * count), w.shape)
    grouped = ops.reshape(flipped, (groups, inputs // groups, outputs, *window))
    swapped = ops.transpose(grouped, (0, 2, *range(3, 3 + count), 1))
    w = ops.reshape(swapped, (groups * outputs, *window, inputs // groups))
    return _finish_conv(call, ops.conv(channels_last(x), w, None, padding, dilation, groups, stride))


def _pooled(call: OnnxCall, kind: str, x: Node, counted: bool = False) -> Node:
    x, window = channels_last(x), call.get("kernel_shape")
    stride, dilation, reach = _geometry(call, window)
    padding = _padding(call, stride, reach)
    if call.get("ceil_mode", 0) and _auto_pad(call) == "NOTSET":
        # More padding rounds the length up, but no window may start in it, and a mean never counts it.
        more = [
            max(min(step, fixed(n - after)) - 1, 0) for step, n, (_, after) in zip(stride, reach, padding, strict=True)
        ]
        if counted and any(more) and max(dilation) > 1:
            for size, step, n, sides, extra in zip(x.shape[1:-1], stride, reach, padding, more, strict=True):
                travel = fixed(size + sum(sides) - n)
                if (travel + extra) // step > travel // step:
                    raise UnsupportedOnnx(
                        "runtimes disagree on the mean of a dilated window that ceil_mode pushes outside"
                    )
        if counted and any(more):
            x = ops.pad(x, ops.constant(0, x.dtype), [(0, 0), *padding, (0, 0)])
            padding, counted = [(0, 0)] * len(window), False
        padding = [(before, after + n) for (before, after), n in zip(padding, more, strict=True)]
    return channels_first(ops.pool(kind, x, window, stride, padding, dilation, counted))


@converts("MaxPool", "AveragePool")
def _pool(call: OnnxCall) -> Node:
    call.ignore("storage_order")  # of the indices, an output that is refused
    return _pooled(call, "max" if call.op == "MaxPool" else "mean", call[0], bool(call.get("count_include_pad", 0)))


@converts("LpPool", "GlobalLpPool")
def _lp_pool(call: OnnxCall) -> Node:
    x, power = ops.widened(call[0]), call.get("p", 2)
    ops.require(power > 0, "p must be positive")
    terms = apply("pow", apply("abs", x), power)
    total = _pooled(call, "sum", terms) if call.op == "LpPool" else ops.reduce("sum", terms, range(2, x.rank))
    return ops.narrowed(apply("pow", total, 1 / power), call[0].dtype)


@converts("GlobalAveragePool", "GlobalMaxPool")
def _global_pool(call: OnnxCall) -> Node:
    return ops.reduce("max" if "Max" in call.op else "mean", call[0], range(2, call[0].rank))
