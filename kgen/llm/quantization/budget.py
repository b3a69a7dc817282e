"""Spends a number of bits a weight where they lower the KL divergence most.

Small errors add: each matrix adds its sensitivity times its squared error. A sensitivity is measured by adding noise to
that matrix alone, and running a few tokens from there to the logits. All such probes go through each layer together.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from kgen.errors import KgenError
from kgen.formats.definition import dequantize
from kgen.llm.checkpoints import StoredTensor
from kgen.llm.evaluation import StageProgress, divergences, log_softmax
from kgen.llm.layer_range import LayerRange, with_tensors
from kgen.llm.quantization.layers import naming, taps_of
from kgen.llm.quantization.matrices import Encoding, ModelMatrix, is_same, is_tied, with_stored
from kgen.llm.stored_model import StoredModel
from kgen.runtime.quantizer.calibration import InputStatistics, spread_rows
from kgen.runtime.quantizer.hessian import DAMPING, Hessian, column_weights
from kgen.runtime.quantizer.rows import quantize
from kgen.spec.format import Format

Candidates = Mapping[ModelMatrix, Sequence[Encoding]]

_PROBE_TOKENS = 128
_NOISE = 0.05  # of a row's RMS: about the error of five bits
_LIKELY_TOKENS = 4096  # of the vocabulary, over which a probe's divergence is taken
_SURVEYED_WINDOWS = 12
_SAMPLED_EXPERTS = 8


def allowed_bytes(candidates: Candidates, bits: float, other_bytes: int, weights: int) -> int:
    """For the matrices, if the model's other tensors take `other_bytes`."""
    least = sum(min(map(matrix.bytes_in, encodings)) for matrix, encodings in candidates.items())
    if (allowed := int(bits * weights / 8) - other_bytes) < least:
        needed = math.ceil(800 * (least + other_bytes) / weights) / 100
        raise KgenError(
            f"{bits:g} bits a weight are too few. With its patterns, and the smallest formats whose blocks fit its "
            f"rows, this model takes {needed:g}"
        )
    return allowed


def cheapest(candidates: Candidates, losses: Mapping[ModelMatrix, np.ndarray], allowed: int) -> list[Encoding]:
    """From the smallest of each, it takes the change that saves the most loss for its bytes, while any fits."""
    shape = len(candidates), max(map(len, candidates.values()))
    sizes, loss, rows = np.full(shape, np.inf), np.zeros(shape), np.arange(shape[0])
    for row, (matrix, encodings) in enumerate(candidates.items()):
        sizes[row, : len(encodings)] = [matrix.bytes_in(encoding) for encoding in encodings]
        loss[row, : len(encodings)] = losses.get(matrix, 0)
    chosen = sizes.argmin(axis=1)
    while True:
        extra, saved = sizes - sizes[rows, chosen, None], loss[rows, chosen, None] - loss
        worth = np.where(extra <= allowed - sizes[rows, chosen].sum(), saved / np.maximum(extra, 1), 0)
        if worth.max() <= 0:
            return [encodings[index] for encodings, index in zip(candidates.values(), chosen, strict=True)]
        row, chosen[row] = divmod(int(worth.argmax()), shape[1])


class LossSurvey:
    """With no `windows`, the model is probed with random tokens, and errors are those of `importance` or of none."""

    def __init__(
        self,
        model: StoredModel,
        candidates: Candidates,
        windows: np.ndarray | None,
        importance: Callable[[ModelMatrix], np.ndarray | None],
    ) -> None:
        self.model, self.importance, self.has_text = model, importance, windows is not None
        self.candidates = {matrix: encodings for matrix, encodings in candidates.items() if len(encodings) > 1}
        self.rng = np.random.default_rng(0)
        if windows is None:
            windows = self.rng.integers(0, model.vocabulary, (1, min(_PROBE_TOKENS, model.trained_context)))
        self.windows = windows[spread_rows(len(windows), _SURVEYED_WINDOWS)]

    def losses(self, progress: StageProgress) -> dict[ModelMatrix, np.ndarray]:
        """The divergence that each candidate of each matrix is expected to add."""
        model, tokens = self.model, self.windows[len(self.windows) // 2, None, :_PROBE_TOKENS]
        embed = LayerRange(model, range(0), embeds=True)
        hidden, probes = embed(self.windows)["hidden"], embed(tokens)["hidden"]  # the first probe has no noise
        probed: list[tuple[ModelMatrix, np.ndarray]] = []  # for each other one, errors over that of its noise
        outer = {matrix.role: matrix for matrix in self.candidates if matrix.layer is None}
        if embedding := outer.get("embedding"):
            probes = np.concatenate([probes, self._noisy(probes[0])[None]])
            probed.append((embedding, self._errors(embedding, None)))
        for number in range(len(model.layers)):
            progress("Probing layers", number, len(model.layers))
            matrices = [matrix for matrix in self.candidates if matrix.layer == number]
            taps = taps_of(model, number, hidden, ["hidden", *sorted({matrix.input for matrix in matrices})])
            hidden, started = taps["hidden"].reshape(hidden.shape), []
            for matrix in matrices:
                started.append(self._probe(number, matrix, probes[:1]))
                probed.append((matrix, self._errors(matrix, taps[matrix.input])))
            probes = np.concatenate([LayerRange(model, range(number, number + 1))(probes)["hidden"], *started])
        head = outer.get("embedding" if is_tied(model) else "head")
        probed += [(head, self._errors(head, taps_of(model, None, hidden, ["head"])["head"]))] if head else []
        losses: dict[ModelMatrix, np.ndarray] = {}
        for (matrix, errors), divergence in zip(probed, self._divergences(probes), strict=False):
            losses[matrix] = losses.get(matrix, 0) + max(divergence, np.finfo(np.float32).eps) * errors
        progress("Probing layers", len(model.layers), len(model.layers))
        return losses

    def _noisy(self, rows: np.ndarray) -> np.ndarray:
        values = rows.astype(np.float32)
        sizes = _NOISE * np.sqrt(np.square(values).mean(axis=-1, keepdims=True))
        return values + sizes * (2 * self.rng.integers(0, 2, values.shape, np.int8) - 1)

    def _probe(self, number: int, matrix: ModelMatrix, hidden: np.ndarray) -> np.ndarray:
        dtype = np.dtype(np.float32) if (own := matrix.tensors[0].dtype) is None else own  # no new kernel is needed
        pieces = [self._noisy(matrix.weights(expert)).astype(dtype) for expert in range(matrix.count)]
        changed = with_stored(self.model, number, {tensor.name: tensor for tensor in matrix.stored(dtype, pieces)})
        return LayerRange(changed, range(number, number + 1))(hidden)["hidden"]

    def _divergences(self, probes: np.ndarray) -> list[float]:
        """Of each probe from the first, and then of noise in the head."""
        model = self.model
        logits = LayerRange(model, range(0), predicts=True)(probes[:1])["logits"][0]
        likely = np.sort(np.argsort(-np.exp(log_softmax(logits)).sum(axis=0))[:_LIKELY_TOKENS])
        cut = {role: model.tensors[role].rows(likely) for role in ("head", "head_bias") if role in model.tensors}
        head, noisy = (
            LayerRange(
                with_tensors(model, None, cut | {"head": StoredTensor.of_array("head", w)}), range(0), predicts=True
            )
            for w in (cut["head"].values(), self._noisy(cut["head"].values()))
        )
        exact = log_softmax(head(probes[:1])["logits"].astype(np.float64))
        runs = [*((head, probe[None]) for probe in probes[1:]), (noisy, probes[:1])]
        return [divergences(exact, log_softmax(run(x)["logits"].astype(np.float64))).mean() for run, x in runs]

    def _errors(self, matrix: ModelMatrix, inputs: np.ndarray | None) -> np.ndarray:
        """The squared output error of each candidate on some rows, over that of the noise."""
        experts, (n, k) = spread_rows(matrix.count, _SAMPLED_EXPERTS), matrix.shape[-2:]
        rows = spread_rows(n, 32 // len(experts))
        sample = np.concatenate([matrix.weights(expert, rows) for expert in experts]).astype(np.float32)
        x, given = np.ones((1, k), np.float32) if inputs is None else inputs.reshape(-1, k), self.importance(matrix)
        squares = np.square(x).mean(axis=0) if given is None or inputs is None else given.mean(axis=0)
        weights = column_weights("importance", squares, DAMPING) if self.has_text or given is not None else None

        def error(encoding: Encoding) -> float:
            if not isinstance(encoding, Format) or is_same(encoding, matrix.encoding):
                return 0
            lost = dequantize(encoding, quantize(encoding, sample, weights)) - sample
            return float(np.square(lost).sum(axis=0) @ squares)

        with naming([matrix]):
            errors = np.array([error(encoding) for encoding in self.candidates[matrix]])
            if self.has_text and inputs is not None and matrix.count == 1 and errors.any():
                middle = np.flatnonzero(errors)[np.argsort(errors[errors > 0])[np.count_nonzero(errors) // 2]]
                errors *= _feedback_gain(self.candidates[matrix][middle], sample, weights, InputStatistics.of(x))
        return errors / (_NOISE**2 * np.square(sample).mean(axis=1).sum() * squares.sum() or 1)


def _feedback_gain(fmt: Encoding, sample: np.ndarray, weights: np.ndarray | None, inputs: InputStatistics) -> float:
    """The share of the error that error feedback leaves. It depends far more on the inputs than on the format."""
    assert isinstance(fmt, Format)
    blocks = quantize(fmt, sample, weights), quantize(fmt, sample, hessian=Hessian(inputs.gram))
    plain, fed_back = (inputs.error(dequantize(fmt, each) - sample) for each in blocks)
    return min(fed_back / plain, 1) if plain else 1
