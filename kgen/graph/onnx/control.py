"""ONNX's If, Loop and Scan."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from kgen.graph import loops, ops
from kgen.graph.counts import NeedsCounts
from kgen.graph.elementwise import BOOL, I64
from kgen.graph.ir import Node
from kgen.graph.known import DependsOnValues
from kgen.graph.onnx.call import OnnxCall, UnsupportedOnnx, axis_in, converts
from kgen.ir import dims
from kgen.ir.dims import Dim, Symbolic, fixed

MAX_UNROLLED = 10_000  # steps
_ENDLESS = 2**31 - 1  # exporters write this or more as the count of a loop that only its condition ends

# Of the carried tensors, the rows and a name for the step: whether to go on, and then what a `loops.Step` gives.
_Body = Callable[[Sequence[Node], Sequence[Node], str], list[Node]]


def _decide(call: OnnxCall, condition: Node) -> bool:
    """If only a run can, the model is compiled once for each answer."""
    if isinstance(answer := call.count(ops.cast(condition, I64), "condition"), Symbolic):
        raise NeedsCounts
    return bool(answer)


@converts("If")
def _if(call: OnnxCall) -> list[Node]:
    call.ignore("then_branch", "else_branch")
    return call.subgraph("then_branch" if _decide(call, call[0]) else "else_branch", [], "")


def _run(call: OnnxCall, count: Dim, carried: Sequence[Node], sliced: Sequence[Node], body: _Body) -> list[Node]:
    """As one body for all steps if it can be. It is unrolled if its shapes or its condition depend on the step."""

    def step(states: Sequence[Node], rows: Sequence[Node]) -> list[Node]:
        with call.counts.in_body(count):
            condition, *results = body(states, rows, "")
        if count != 0 and not call.value(condition):
            raise loops.StepsDiffer
        return results

    with suppress(loops.StepsDiffer, DependsOnValues):
        if not isinstance(count, int) or count < _ENDLESS:
            return loops.loop(count, carried, sliced, step)
    stacks = []
    for index in range(fixed(count)):
        if index == MAX_UNROLLED:
            raise UnsupportedOnnx(f"its steps differ, or its condition ends it, and it takes over {index} of them")
        rows = [ops.constant(index, I64) if x.op == "iota" else ops.gather(x, ops.constant(index, I64)) for x in sliced]
        condition, *results = body(carried, rows, f"{index}/")
        carried = results[: len(carried)]
        stacks.append([ops.reshape(y, (1, *y.shape)) for y in results[len(carried) :]])
        try:
            if not call.known(condition).item():
                break
        except DependsOnValues:
            raise UnsupportedOnnx("its condition depends on the values that its steps compute") from None
    return [*carried, *(ops.concat(rows, 0) for rows in zip(*stacks, strict=True))]


@converts("Loop")
def _loop(call: OnnxCall) -> list[Node]:
    carried, true = [call[index] for index in range(2, len(call.inputs))], ops.constant(True, BOOL)
    has_condition = call.optional(1) is not None  # without one, the body's is not looked at
    count = dims.maximum(call.count(call[0]), 0) if call.optional(0) else _ENDLESS
    count = count if not has_condition or _decide(call, call[1]) else 0

    def body(states: Sequence[Node], rows: Sequence[Node], place: str) -> list[Node]:
        condition, *results = call.subgraph("body", [*rows, true, *states], place)
        return [condition if has_condition else true, *results]

    return _run(call, count, carried, [ops.iota(count)], body)


def reversed_rows(x: Node) -> Node:
    return ops.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1) if x.shape[0] != 0 else x


def _moved(x: Node, source: int, target: int) -> Node:
    order = [axis for axis in range(x.rank) if axis != source]
    return ops.transpose(x, [*order[:target], source, *order[target:]])


@converts("Scan")
def _scan(call: OnnxCall) -> list[Node]:
    if call.opset < 9:
        raise UnsupportedOnnx("the form of opset 8, which has a batch axis, is not supported")
    count = call.get("num_scan_inputs")
    ops.require(0 < count <= len(call.inputs), f"it cannot scan {count} of {len(call.inputs)} inputs")
    carried, sliced = call.operands[:-count], call.operands[-count:]

    def settings(side: str, tensors: Sequence[Node]) -> list[tuple[Node, int, bool]]:
        axes, backward = (call.get(f"scan_{side}_{key}", [0] * len(tensors)) for key in ("axes", "directions"))
        return [(x, axis_in(a, x.rank), bool(b)) for x, a, b in zip(tensors, axes, backward, strict=True)]

    def body(states: Sequence[Node], rows: Sequence[Node], place: str) -> list[Node]:
        return [ops.constant(True, BOOL), *call.subgraph("body", [*states, *rows], place)]

    inputs = [(_moved(x, axis, 0), is_backward) for x, axis, is_backward in settings("input", sliced)]
    sliced = [reversed_rows(x) if is_backward else x for x, is_backward in inputs]
    results = _run(call, sliced[0].shape[0], carried, sliced, body)
    stacks = settings("output", results[len(carried) :])
    return [*results[: len(carried)], *(_moved(reversed_rows(y) if back else y, 0, axis) for y, axis, back in stacks)]
