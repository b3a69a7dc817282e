"""What a fused contraction means, from the plain ops that define it."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from kgen.ir.fused import fusion_op, prologue_op, slot_sum, summed_slots, sums_op, without_prologue
from kgen.ir.op import Tensor
from kgen.ir.shapes import expanded
from kgen.reference.evaluate import check_indices

if TYPE_CHECKING:
    from kgen.reference.cases import Outputs, ReferenceCase


def fused_results(case: ReferenceCase, errors: tuple[float, ...]) -> Iterator[Outputs]:
    """As `ReferenceCase.results`. Sums may err apart, so there are more results than errors; the true one is last."""
    op = case.op
    if op.prologue:
        activations = next(case.of(prologue_op(op)).results())
        yield from case.of(without_prologue(op), activations).results(errors)
    elif op.index and (slots := summed_slots(op, op.output)):
        terms_op, total_op = slot_sum(op)
        terms = [result[terms_op.output.name] for result in case.of(terms_op).results(errors)]
        if len(errors) > 1:
            # Each term may be at either end of its range, and they may be added in any order.
            low, high = np.fmin.reduce(terms), np.fmax.reduce(terms)
            count = np.prod([case.sizes(op.index.slot)[axis] for axis in slots])
            rounding = np.nan_to_num(np.abs(terms[-1]) * np.float32((count + 8) * 2.0**-23), posinf=0)
            terms = [low - rounding, high + rounding, terms[-1]]
        for each in terms:
            yield next(case.of(total_op, {terms_op.output.name: each}).results())
    else:
        tensors = {w: sums_op(op, w, f"_{w.name}").output for w in op.weights}
        sums = [_sums(case, w, tensors[w].name, errors) for w in op.weights]
        corners = itertools.product(*(each[:2] for each in sums)) if len(errors) > 1 and len(sums) > 1 else ()
        for arrays in (*corners, *zip(*sums, strict=True)):
            given = {tensor.name: array for tensor, array in zip(tensors.values(), arrays, strict=True)}
            yield next(case.of(fusion_op(op, tensors), given).results())


def _sums(case: ReferenceCase, w: Tensor, name: str, errors: tuple[float, ...]) -> Sequence[np.ndarray]:
    """For each error. An expert is multiplied by the tokens that pick it, and its slots are taken from that."""
    index, plain = case.op.index, case.of(sums_op(case.op, w, name, is_indexed=False))
    if not (index and index.indexes):
        return [result[name] for result in plain.results(errors)]
    check_indices(index.name, case.arrays[index.name], plain.sizes(w.slot)[index.indexes], wraps=False)
    indexed = case.of(sums_op(case.op, w, name))
    shape, axes = indexed.shapes[name], list(indexed.sizes(indexed.op.output.slot))
    ids = indexed.spread(case.arrays[index.name], index.layout, indexed.op.output, {})
    first = next((axis for axis in axes[:1] if axis in plain.free_axes and axis in index.layout), None)
    layout = tuple(axis for axis in plain.op.output.layout if axis != index.indexes)
    sums = [np.zeros(shape, np.float32) for _ in errors]
    for expert in np.unique(ids[..., :1] if axes and axes[-1] not in expanded(index.layout, len(shape)) else ids):
        is_picked = ids == expert
        rows = np.flatnonzero(is_picked.reshape(len(ids), -1).any(axis=1)) if first else ...
        part = plain.cut({index.indexes: np.array([expert]), **({first: rows} if first else {})})  # type: ignore[dict-item]
        at = list(part.sizes(part.op.output.slot)).index(index.indexes)
        for total, result in zip(sums, part.results(errors), strict=True):
            values = _aligned(result[name].take(0, at), layout, axes)
            total[rows] = np.where(is_picked[rows], values, total[rows])
    return sums


def _aligned(array: np.ndarray, layout: tuple[str, ...], axes: Sequence[str]) -> np.ndarray:
    """With an axis of one element for each of `axes` that it lacks. Its own are in their order."""
    sizes = dict(zip(expanded(layout, array.ndim), array.shape, strict=True))
    return array.reshape([sizes.get(axis, 1) for axis in axes])
