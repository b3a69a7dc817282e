"""What attention means, in float64. `kgen.ir.attention` says it in words."""

import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from kgen.errors import value_out_of_range
from kgen.formats.definition import dequantize
from kgen.ir.attention import PAGE_TABLE, AttentionProblem, caches, is_paged, named, stored_slots
from kgen.ir.op import Op, Tensor
from kgen.ir.problem import Strided
from kgen.reference.activations import quantized_values

Arrays = Mapping[str, np.ndarray]

_SCORES_AT_ONCE = 1 << 21


class SequenceRows(NamedTuple):
    batch: int  # its place along B of q and y; 0 if paged
    first: int  # its first row of those
    queries: int
    position: int  # of its first query
    keys: tuple[Any, np.ndarray]  # for each key: its place along B or its page, and its row there


def _check(where: str, name: str, values: np.ndarray, low: Any, high: Any) -> None:
    values, low, high = np.broadcast_arrays(values, low, high)
    if (outside := np.flatnonzero((values < low) | (values > high))).size:
        raise value_out_of_range(where, name, *(int(array[outside[0]]) for array in (values, low, high)))


def sequences(problem: AttentionProblem, flats: Arrays, where: str = "") -> list[SequenceRows]:
    """Raises TensorError for a length or a page out of range. `flats` needs only the slots of integers."""
    shape, where = problem.shape, where or problem.op.name

    def vector(name: str, count: int) -> np.ndarray:
        return flats[name].reshape(-1)[problem.view(name).offset :][:count].astype(np.int64)

    if not is_paged(problem.op):
        lengths = np.full(shape.batch, shape.keys)
        if named(problem.op, "key_lengths"):
            _check(where, "key_lengths", lengths := vector("key_lengths", shape.batch), 0, shape.keys)
        has_offsets = named(problem.op, "query_offsets")
        positions = vector("query_offsets", shape.batch) if has_offsets else lengths - shape.queries
        pairs = enumerate(zip(positions.tolist(), lengths, strict=True))
        return [SequenceRows(b, 0, shape.queries, position, (b, np.arange(length))) for b, (position, length) in pairs]
    counts = (shape.batch + 1, shape.batch + 1, shape.entries, shape.batch)
    starts, bounds, pages, last = map(vector, PAGE_TABLE, counts)
    _check(where, "qo_indptr", starts[:1], 0, 0)
    _check(where, "qo_indptr", starts[1:], starts[:-1], shape.queries)
    _check(where, "qo_indptr", starts[-1:], shape.queries, shape.queries)
    _check(where, "paged_kv_indptr", bounds, np.r_[0, bounds[:-1]], shape.entries)
    _check(where, "paged_kv_last_page_len", last, np.diff(bounds) > 0, shape.keys)
    _check(where, "paged_kv_indices", pages[bounds[0] : bounds[-1]], 0, problem.extent - 1)
    found = []
    for b in range(shape.batch):
        length = (bounds[b + 1] - bounds[b] - 1) * shape.keys + last[b] if bounds[b + 1] > bounds[b] else 0
        entry, row = np.divmod(np.arange(length), shape.keys)
        first, count = int(starts[b]), int(starts[b + 1] - starts[b])
        found.append(SequenceRows(0, first, count, int(length) - count, (pages[bounds[b] + entry], row)))
    return found


def score_count(problem: AttentionProblem, flats: Arrays) -> int:
    """The pairs of a query's head and a key that it sees, leaving any mask aside."""
    count = 0
    for sequence in sequences(problem, flats):
        ends, length = sequence.position + 1 + np.arange(sequence.queries), len(sequence.keys[1])
        firsts = np.maximum(ends - problem.window, 0) if problem.window else np.zeros_like(ends)
        count += int(np.maximum((np.minimum(ends, length) if problem.causal else length) - firsts, 0).sum())
    return count * problem.shape.heads


class AttentionEvaluation:
    """One problem, with the contiguous array of each slot."""

    def __init__(self, problem: AttentionProblem, flats: Arrays) -> None:
        self.op, self.problem, self.flats = problem.op, problem, flats

    def run(self, error: float = 0.0) -> None:
        """`error` moves each output as far as that share of error in every sum could."""
        with np.errstate(all="ignore"):
            y, reach = self.results
            self.by_query(self.op.output.name, self.problem.shape.value_size)[...] = y + reach * error

    def by_query(self, name: str, size: int) -> np.ndarray:
        """A view [B, T, H, size] of q or y."""
        shape, view = self.problem.shape, self.problem.view(name)
        sizes = (1 if is_paged(self.op) else shape.batch, shape.queries, shape.heads, size)
        return Strided(sizes, (*view.strides[:3], 1), view.offset).within(self.flats[name])

    def by_key(self, tensor: Tensor, size: int, sequence: SequenceRows) -> np.ndarray:
        """The values [keys, Hkv, size] of K or V."""
        shape, fmt, rows = self.problem.shape, tensor.format, []
        widths = [part.row_bytes(size // fmt.weights) for part in fmt.parts] if fmt else [size]
        for slot, width in zip(stored_slots(tensor), widths, strict=True):
            view = self.problem.view(slot.name)
            count, step = (self.problem.extent, view.pick) if is_paged(self.op) else (shape.batch, view.strides[0])
            whole = Strided((count, shape.keys, shape.kv_heads, width), (step, *view.strides[3:5], 1), view.offset)
            rows.append(whole.within(self.flats[slot.name])[sequence.keys].reshape(-1, width))
        values = dequantize(fmt, {part.key: own for part, own in zip(fmt.parts, rows, strict=True)}) if fmt else rows[0]
        return values.astype(np.float64).reshape(-1, shape.kv_heads, size)

    def bias(self, sequence: SequenceRows, rows: np.ndarray, heads: slice) -> np.ndarray:
        """[rows, heads or 1, keys]: what is added to the scores. It is -inf for a key that is not seen."""
        problem, shape, count = self.problem, self.problem.shape, len(sequence.keys[1])
        behind = (sequence.position + rows)[:, None, None] - np.arange(count)
        is_seen = ((behind >= 0) | (not problem.causal)) & ((behind < problem.window) | (not problem.window))
        if not named(self.op, "mask"):
            return np.where(is_seen, 0, -np.inf)
        view = problem.view("mask")
        whole = Strided(shape[:4], view.strides[:4], view.offset).within(self.flats["mask"])
        mask = whole[sequence.batch, rows, heads, :count]
        return np.where(is_seen, np.where(mask, 0, -np.inf) if mask.dtype == bool else mask.astype(np.float64), -np.inf)

    def tiles(self, sequence: SequenceRows) -> Iterator[tuple[np.ndarray, int]]:
        """Some queries of a sequence, and a KV head."""
        shape, count = self.problem.shape, sequence.queries
        step = max(_SCORES_AT_ONCE * shape.kv_heads // max(shape.heads * len(sequence.keys[1]), 1), 1)
        for first in range(0, count, step):
            yield from ((np.arange(first, min(first + step, count)), head) for head in range(shape.kv_heads))

    @cached_property
    def results(self) -> tuple[np.ndarray, np.ndarray]:
        """The outputs, and how far errors in the scores and in the sum over V can move each."""
        op, problem, shape = self.op, self.problem, self.problem.shape
        q = self.by_query(op.x.name, shape.head_size)
        if op.x.compute_block:
            q = quantized_values(q.reshape(-1, shape.head_size), op.x.compute_block).reshape(q.shape)
        q = q.astype(np.float64) * (shape.head_size**-0.5 if problem.scale is None else problem.scale)
        sinks = np.full(shape.heads, -np.inf)
        if named(op, "sinks"):
            sinks[:] = self.flats["sinks"].reshape(-1)[problem.view("sinks").offset :][: shape.heads]
        y, reach = np.zeros((2, *q.shape[:3], shape.value_size))
        group = shape.heads // shape.kv_heads
        for sequence in sequences(problem, self.flats):
            k, v = (self.by_key(cache, size, sequence) for cache, size in zip(caches(op), shape[5:7], strict=True))
            for rows, head in self.tiles(sequence):
                heads = slice(head * group, head * group + group)
                at = sequence.batch, sequence.first + rows, heads
                bias = self.bias(sequence, rows, heads)
                y[at], reach[at] = _attend(q[at], k[:, head], v[:, head], bias, sinks[heads], problem.softcap)
        return y, np.nan_to_num(reach, posinf=0)


def _attend(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, bias: np.ndarray, sinks: np.ndarray, softcap: float
) -> tuple[np.ndarray, np.ndarray]:
    """q is [rows, heads, D], and scaled. The second result is the reach of errors."""
    is_seen, scores = bias != -np.inf, np.tensordot(q, k, (2, 1))
    scores = np.where(is_seen, (softcap * np.tanh(scores / softcap) if softcap else scores) + bias, -np.inf)
    top = np.maximum(scores.max(2, initial=np.finfo(np.float64).min), sinks)[..., None]
    weights = np.exp(scores - top)
    total = weights.sum(2, keepdims=True) + np.exp(sinks[:, None] - top)
    weights /= np.where(total == 0, 1, total)
    finite = np.where(np.isfinite(v), v, 0)
    y = np.tensordot(weights, finite, 1)
    for key in np.flatnonzero(~np.isfinite(v).all(1)):
        y += np.where(is_seen[..., key, None], weights[..., key, None] * (v[key] - finite[key]), 0)
    sizes = np.tensordot(np.abs(q), np.abs(k), (2, 1)) + np.abs(bias)
    moved = weights * (1 + np.where(weights > 0, sizes, 0))
    reach = np.tensordot(moved, np.abs(finite), 1)
    return y, reach + moved.sum(2, keepdims=True) * np.abs(y)


def sample_tables(op: Op, sizes: Mapping[str, Any], rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Valid lengths and pages. The sequences share the queries and the entries evenly."""
    if not is_paged(op):
        shape = [sizes["B"]] if "B" in op.x.layout else []
        lengths = rng.integers(min(sizes["T"], sizes["S"]), sizes["S"], shape, endpoint=True)
        tables = {"key_lengths": lengths, "query_offsets": rng.integers(0, lengths + 1, shape)}
    else:
        batch, entries = sizes["B"], sizes["Entries"]
        starts, bounds = (np.arange(batch + 1) * total // batch for total in (sizes["T"], entries))
        pages = np.resize(rng.permutation(sizes["Pages"]), entries)
        last = rng.integers(math.ceil(sizes["Page"] / 2), sizes["Page"], batch, endpoint=True)
        tables = dict(zip(PAGE_TABLE, (starts, bounds, pages, last), strict=True))
    return {name: np.asarray(array, np.int32) for name, array in tables.items() if named(op, name)}
