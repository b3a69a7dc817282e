"""Holds each layer of a run against the reference, to show where error enters."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from kgen.graph.evaluate import evaluate, values_of
from kgen.graph.ir import Node
from kgen.graph.lowering.placement import PlacedLayer
from kgen.graph.lowering.views import BufferView
from kgen.ir.dims import shape_of
from kgen.tuning import clock
from kgen.tuning.layers import Trace
from kgen.tuning.model_runs import ModelRun

_MASKED = 1e30  # attention masks put values this large among scores, and would hide any error in those


class Difference(NamedTuple):
    relative: float  # the norm of the difference over that of the reference; infinite if only one side is finite
    largest: float
    differing: int  # elements
    size: int


class LayerError(NamedTuple):
    step: PlacedLayer
    fault: str | None  # if the kernel disagrees with its op's reference, beyond what the order of a float sum allows
    own: (
        Difference | None
    )  # from its nodes run one by one on the inputs that it really had; None for a copy, or in a loop
    total: Difference | None  # from the whole graph run so


def difference(got: np.ndarray, want: np.ndarray) -> Difference:
    a, b = got.astype(np.float64).ravel(), want.astype(np.float64).ravel()
    with np.errstate(all="ignore"):
        gaps = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
        gaps[np.isnan(gaps)] = np.inf
        relative = np.linalg.norm(gaps) / np.linalg.norm(b[np.abs(b) < _MASKED]) if gaps.any() else 0.0
    return Difference(float(relative), float(gaps.max(initial=0)), int(np.count_nonzero(gaps)), gaps.size)


def output_errors(run: ModelRun) -> dict[str, Difference]:
    """Against the model as it was written, before any pass."""
    with clock.quiet_blas():
        expected = evaluate(run.source.graph(run.shapes), run.held, {})
    return {name: difference(run.outputs[name], want) for name, want in expected.items()}


def layer_errors(run: ModelRun) -> Iterator[LayerError]:
    program, sizes = run.plan.program, run.plan.sized.sizes
    actual: dict[Node, np.ndarray] = {program.graph.inputs[name]: array for name, array in run.held.items()}
    results = [result.node for step in program.steps if not step.loop for result in step.layer.results.values()]
    with clock.quiet_blas():
        ideal = dict(zip(results, values_of(results, actual, sizes), strict=True))
    trace, fault = Trace(run), None
    for (call, bench, choice), step, then in zip(trace, run.steps, [*run.steps[1:], None], strict=False):
        fault = fault or bench.mismatch(choice)
        if then is step:
            continue
        own = total = None
        if step.layer.results and not step.loop:
            nodes = {slot: result.node for slot, result in step.layer.results.items()}
            node, arrays = nodes[step.op.output.name], trace.arrays(call)
            with clock.quiet_blas():
                [local] = values_of([node], actual, sizes)
            for slot, stored in nodes.items():
                values = _values(arrays[slot], step.views[slot], sizes)
                actual[stored] = values.reshape(shape_of(stored.shape, sizes))
            own, total = difference(actual[node], local), difference(actual[node], ideal.pop(node))
        yield LayerError(step, fault, own, total)
        fault = None


def _values(span: np.ndarray, view: BufferView, sizes: Mapping[str, int]) -> np.ndarray:
    """A copy of the view's elements, out of the stretch from its lowest to its highest."""
    shape, strides, _ = view.at(sizes)
    first = sum((size - 1) * -stride for size, stride in zip(shape, strides, strict=True) if stride < 0)
    bits = span.reshape(-1).view(f"u{span.itemsize}")[first:]
    return as_strided(bits, shape, [stride * span.itemsize for stride in strides]).copy().view(span.dtype)
