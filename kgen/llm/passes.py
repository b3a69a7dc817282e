"""Runs the graph of a pass: its weights are packed once, and each pass is one native call."""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate, chain
from typing import Any, NamedTuple

import numpy as np

from kgen.errors import TensorError
from kgen.graph.loading import LoadedGraph
from kgen.ir.dims import shape_of
from kgen.ir.shapes import ShapePattern
from kgen.llm.builder import PAGE, PassOptions, build_pass
from kgen.llm.cache import PagePool
from kgen.llm.checkpoints import StoredTensor
from kgen.llm.stored_model import StoredModel, about
from kgen.runtime import records
from kgen.runtime.backend import Backend, Run

Progress = Callable[[int, int], object]  # of the bytes of weights that are packed, and of all


class Span(NamedTuple):
    """The rows of one sequence in a pass."""

    pages: Sequence[int]  # enough for all its tokens, with these
    start: int  # the position of the first
    count: int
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
        rows = {name: (inputs[name].dtype, shape_of(inputs[name].shape[1:], {})) for name in built.state}
        self.pool = PagePool(backend, rows)
        self._ropes = [(rope.frequencies, rope.magnitude) for rope in built.ropes]
        self._last: tuple[object, Run] | None = None

    def inputs(self, rows: np.ndarray, spans: Sequence[Span]) -> dict[str, Any]:
        """`rows` are the tokens of all spans, or their hidden states."""
        ends = list(accumulate((span.count for span in spans), initial=0))
        page_counts = [-(-(span.start + span.count) // PAGE) for span in spans]
        page_ends = list(accumulate(page_counts, initial=0))
        pages = np.zeros(self.pool.capacity, np.int32)  # of one length from step to step, for one plan to serve them
        pages[: page_ends[-1]] = list(chain(*(span.pages[:n] for span, n in zip(spans, page_counts, strict=True))))
        # Where each row would lie if the sequences' pages were one after another.
        places, positions, wanted = list[int](), list[int](), list[int]()
        for span, end, first_page in zip(spans, ends[1:], page_ends, strict=False):
            positions += range(span.start, span.start + span.count)
            places += range(start := first_page * PAGE + span.start, start + span.count)
            wanted += range(end - span.wanted, end)
        page_numbers, offsets = np.divmod(np.array(places, np.int32), PAGE)
        lists = {
            "qo_indptr": ends,
            "wanted_qo_indptr": list(accumulate((span.wanted for span in spans), initial=0)),
            "wanted_rows": wanted,
            "kv_indptr": page_ends,
            "last_page_len": [(span.start + span.count - 1) % PAGE + 1 for span in spans],
        }
        inputs = {name: np.array(values, np.int32) for name, values in lists.items()}
        inputs |= {"tokens": rows, "hidden": rows, "kv_indices": pages, "slots": pages[page_numbers] * PAGE + offsets}
        for number, (frequencies, magnitude) in enumerate(self._ropes):
            angles = np.multiply.outer(positions, frequencies)
            for name, function in (("cos", np.cos), ("sin", np.sin)):
                table = inputs[f"{name}{number}"] = (function(angles) * magnitude).astype(np.float32)
                inputs[f"wanted_{name}{number}"] = table if len(wanted) == len(rows) else table[wanted]
        return inputs | self.pool.arrays

    def sizes(self, spans: Sequence[Span]) -> tuple[int, ...]:
        tokens, wanted = sum(span.count for span in spans), sum(span.wanted for span in spans)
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
