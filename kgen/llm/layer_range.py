"""Runs some of a model's layers alone, and gives what reaches each linear layer, as calibration needs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from kgen.llm.builder import PAGE, PassOptions
from kgen.llm.checkpoints import StoredTensor
from kgen.llm.options import KvCache, cache_encodings
from kgen.llm.passes import PassRunner, Span
from kgen.llm.stored_model import StoredModel
from kgen.runtime.backend import open_backend

_TOKENS_AT_ONCE = 1024


def with_tensors(model: StoredModel, layer: int | None, tensors: Mapping[str, StoredTensor]) -> StoredModel:
    """With others in some roles of a layer, or with None of the model itself. A tied head follows the embedding."""
    if layer is not None:
        layers = (*model.layers[:layer], {**model.layers[layer], **tensors}, *model.layers[layer + 1 :])
        return replace(model, layers=layers)
    is_tied = model.tensors["head"] is model.tensors["embedding"] and "embedding" in tensors
    return replace(model, tensors={**model.tensors, **({"head": tensors["embedding"]} if is_tied else {}), **tensors})


class LayerRange:
    """Only the weights of these layers are read.

    With `embeds` it takes tokens, and otherwise the hidden states that reach its first layer. With `predicts` it goes
    on to the logits. It gives "hidden" or "logits", or else computes only the `taps`. Those may also be a linear
    layer's input, "<layer>.<role>" or "head"; the hidden states after attention, "<layer>.attended"; and the ids and
    weights of a layer's experts, "<layer>.experts" and "<layer>.shares".
    """

    def __init__(
        self,
        model: StoredModel,
        layers: range,
        *,
        embeds: bool = False,
        predicts: bool = False,
        taps: Iterable[str] = (),
        target: str | None = None,
        a8: bool = False,
        kv_cache: KvCache = "f32",
        context: int | None = None,
    ) -> None:
        context = context or model.trained_context
        self._options = PassOptions(a8, cache_encodings(kv_cache), context, layers, embeds, predicts, tuple(taps))
        self._runner = PassRunner(model, self._options, open_backend(target))

    def __call__(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Of tokens [sequences, length] or hidden states [sequences, length, hidden], each from position 0.

        Every result has those two leading axes.
        """
        step, results = max(_TOKENS_AT_ONCE // rows.shape[1], 1), dict[str, np.ndarray]()
        if len(rows) <= step:
            return self._pass(rows)
        for first in range(0, len(rows), step):
            for name, y in self._pass(rows[first : first + step]).items():
                if not first:
                    results[name] = np.empty((len(rows), *y.shape[1:]), y.dtype)
                results[name][first : first + step] = y
        return results

    def _pass(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        (count, length), runner = rows.shape[:2], self._runner
        flat = rows.reshape(count * length, *rows.shape[2:])
        flat = np.require(flat, np.int32 if self._options.embeds else np.float32, ["C", "A"])
        each = -(-length // PAGE)
        pages = runner.pool.take(count * each)
        try:
            spans = [Span(pages[first : first + each], 0, length, length) for first in range(0, len(pages), each)]
            run = runner.plan(runner.sizes(spans))
            outputs = runner.graph.outputs(run, run.output_shapes, runner.inputs(flat, spans))
        finally:
            runner.pool.give_back(pages)
        return {name.removesuffix("_out"): y.reshape(count, length, *y.shape[1:]) for name, y in outputs.items()}
