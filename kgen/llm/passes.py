"""Runs the graph of a pass: its weights are packed once, and each pass is one native call."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from kgen.errors import TensorError
from kgen.graph.loading import LoadedGraph
from kgen.ir.dims import shape_of
from kgen.ir.shapes import ShapePattern
from kgen.llm.builder import PAGE, PassOptions, build_pass
from kgen.llm.cache import PagePool
from kgen.llm.checkpoints import StoredTensor
from kgen.llm.rope import Rope
from kgen.llm.stored_model import StoredModel, about
from kgen.runtime import records
from kgen.runtime.backend import Backend, Run

Progress = Callable[[int, int], object]  # of the bytes of weights that are packed, and of all

_INDICES = ("slots", "wanted_rows", "qo_indptr", "wanted_qo_indptr", "kv_indptr", "kv_indices", "last_page_len")
_TABLES_KEPT = 128


class Span(NamedTuple):
    """The rows of one sequence in a pass."""

    pages: Sequence[int]  # enough for all its tokens, with these
    start: int  # the position of the first
    length: int
    wanted: int  # of the last rows, whose logits are computed


class PassRunner:
    """One thread at a time may use it."""

    def __init__(
        self, model: StoredModel, options: PassOptions, backend: Backend, progress: Progress | None = None
    ) -> None:
        reader = _Reader(progress)
        with about(model.files):
            built = build_pass(model, options, reader.read)
            reader.start(built.matrices)
            inputs = built.graph.inputs
            pattern = ShapePattern({name: node.shape for name, node in inputs.items()})
            self.graph = LoadedGraph(built.graph, pattern, backend, reader.finish)
        for tensor in model.files.tensors.values():  # touching a page of a file maps its neighbours too
            tensor.release()
        rows = {name: (inputs[name].dtype, shape_of(inputs[name].shape[1:], {})) for name in built.state}
        self.pool = PagePool(backend, rows)
        self._tables = {
            f"{function.__name__}{number}": lru_cache(_TABLES_KEPT)(partial(_table, function, rope))
            for number, rope in enumerate(built.ropes)
            for function in (np.cos, np.sin)
        }
        self._last: tuple[object, Run] | None = None

    def inputs(self, rows: np.ndarray, spans: Sequence[Span]) -> dict[str, Any]:
        """`rows` are the tokens of all spans, or their hidden states.

        A decode step finds the caches cold, where each call of NumPy costs microseconds. So this makes few.
        """
        slots, wanted, pages, last_lengths = list[int](), list[int](), list[int](), list[int]()
        row_ends, wanted_ends, page_ends, pieces = [0], [0], [0], list[tuple[int, int, int]]()
        for own, start, count, last in spans:
            end = start + count
            for number in range(start // PAGE, used := -(-end // PAGE)):
                first, stop = max(start - number * PAGE, 0), min(end - number * PAGE, PAGE)
                slots += range(own[number] * PAGE + first, own[number] * PAGE + stop)
                pieces.append((number, first, stop))
            pages += own[:used]
            wanted += range(len(slots) - last, len(slots))
            last_lengths.append((end - 1) % PAGE + 1)
            row_ends.append(len(slots))
            wanted_ends.append(len(wanted))
            page_ends.append(len(pages))
        pages += [0] * (self.pool.capacity - len(pages))  # of one length from step to step, so one plan serves them
        lists = slots, wanted, row_ends, wanted_ends, page_ends, pages, last_lengths
        inputs = {name: np.array(values, np.int32) for name, values in zip(_INDICES, lists, strict=True)}
        for name, table_of in self._tables.items():
            parts = [table_of(number)[first:stop] for number, first, stop in pieces]
            table = inputs[name] = parts[0] if len(parts) == 1 else np.concatenate(parts)
            inputs[f"wanted_{name}"] = table if len(wanted) == len(slots) else table[wanted]
        return {**inputs, "tokens": rows, "hidden": rows, **self.pool.arrays}

    def sizes(self, spans: Sequence[Span]) -> tuple[int, ...]:
        tokens, wanted = sum(span.length for span in spans), sum(span.wanted for span in spans)
        sizes = {"tokens": tokens, "sequences": len(spans), "wanted": wanted, "pages": self.pool.capacity}
        return tuple(sizes[name] for name in self.graph.plan.inputs.symbols)

    def plan(self, sizes: tuple[int, ...]) -> Run:
        key = sizes, records.generation()
        if self._last is None or self._last[0] != key:
            if (run := self.graph.executable.at(sizes)) is None:
                given = dict(zip(self.graph.plan.inputs.symbols, sizes, strict=True))
                raise TensorError(f"the tensors of a pass would be too large, with {given}")
            self._last = key, run
        return self._last[1]

    def run(self, rows: np.ndarray, spans: Sequence[Span], outputs: Mapping[str, np.ndarray]) -> None:
        self.graph.run_into(self.plan(self.sizes(spans)), self.inputs(rows, spans), outputs)


def _table(function: np.ufunc, rope: Rope, page: int) -> np.ndarray:
    """The cosines or the sines at the positions of a sequence's page."""
    angles = np.multiply.outer(np.arange(page * PAGE, (page + 1) * PAGE), rope.frequencies)
    return (function(angles) * rope.magnitude).astype(np.float32)


class _Reader:
    """Reads matrices for packing, and then lets go of the file's pages, so that few weights are ever held twice."""

    def __init__(self, progress: Progress | None) -> None:
        self._progress = progress or (lambda done, total: None)
        self._open: list[StoredTensor] = []

    def start(self, matrices: Sequence[StoredTensor]) -> None:
        self._left = {tensor: tensor.nbytes for tensor in matrices}
        self._done, self._total = 0, sum(self._left.values())
        self._progress(0, self._total)

    def read(self, tensor: StoredTensor) -> Any:
        self._open.append(tensor)
        return tensor.read()

    def finish(self) -> None:
        while self._open:
            (tensor := self._open.pop()).release()
            self._done += self._left.pop(tensor, 0)
            self._progress(self._done, self._total)
