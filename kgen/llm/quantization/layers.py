"""Quantizes a model's matrices in the order in which a text reaches them.

Two sets of hidden states go from layer to layer: those of the source, and those of the model as far as it is quantized.
The last matrix of attention and of the MLP is fitted to the inputs that it will really get, and to outputs that bring
the hidden states back to the source's. So it makes up for errors of the matrices before it.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby

import numpy as np

from kgen.errors import ModelError, TensorError
from kgen.llm.checkpoints import StoredTensor
from kgen.llm.layer_range import LayerRange, with_tensors
from kgen.llm.quantization.matrices import Encoding, ModelMatrix, is_tied, with_stored
from kgen.llm.stored_model import StoredModel
from kgen.runtime.quantizer.calibration import (
    DAMPINGS,
    Goal,
    InputStatistics,
    Shortfall,
    best_damping,
    calibrated,
)
from kgen.runtime.quantizer.hessian import DAMPING, column_weights
from kgen.runtime.quantizer.rows import quantize
from kgen.spec.format import Blocks, Format

Result = tuple[ModelMatrix, list[StoredTensor]]

# The matrices whose outputs are added to the hidden states, with the names of those before and after.
_SUMS = {"output": ("input", "attended"), "down": ("attended", "hidden")}
_SEARCHED_LAYERS = 4  # the best damping is searched for in the first so many, and then in one of every so many
_FINE_BITS = 8  # a head with as many gains too little from error feedback to repay the time
_BORROWED_TOKENS = 1 / 4  # for each column: those of the whole layer that count among each expert's own


@contextmanager
def naming(matrices: Sequence[ModelMatrix]) -> Iterator[None]:
    try:
        yield
    except TensorError as error:
        raise ModelError(f"{' or '.join(matrix.name for matrix in matrices)}: {error}") from None


def _for_other_texts(damping: float) -> float:
    """Held-out tokens are of the calibration text's kind. Their best damping is too little for any other kind.

    Three times as much adds a few percent to their error, and takes a tenth to a third off that of source code.
    """
    return 3 * max(damping, DAMPING)


def uncalibrated(matrix: ModelMatrix, encoding: Encoding, importance: np.ndarray | None = None) -> Result:
    """`importance` is [experts, K]."""
    pieces: list[Blocks | np.ndarray] = []
    with naming([matrix]):
        for expert, weights in enumerate(map(matrix.weights, range(matrix.count))):
            if isinstance(encoding, Format):
                own = None if importance is None else column_weights("importance", importance[expert], DAMPING)
                pieces.append(quantize(encoding, weights, own))
                continue
            with np.errstate(over="ignore"):
                pieces.append(cast := weights.astype(encoding))
            if not np.isfinite(cast).all():
                raise TensorError(f"it has weights that are too large for {encoding.name}. Use bf16 or f32")
    return matrix, list(matrix.stored(encoding, pieces))


def taps_of(
    model: StoredModel, layer: int | None, hidden: np.ndarray, names: Sequence[str], a8: bool = False
) -> dict[str, np.ndarray]:
    """Of a layer, or with None of the head, by their names within it. Each is [tokens, ...]."""
    layers = range(0) if layer is None else range(layer, layer + 1)
    taps = {name if name in ("hidden", "head") else f"{layer}.{name}": name for name in names}
    found = LayerRange(model, layers, predicts=layer is None, taps=taps, a8=a8)(hidden)
    if not all(np.isfinite(array).all() for array in found.values()):
        place = "the last norm" if layer is None else f"layer {layer}"
        raise ModelError(f"{model.files.path}: {place} gives numbers that are not finite. Are its weights damaged?")
    return {name: found[tap].reshape(-1, *found[tap].shape[2:]) for tap, name in taps.items()}


class LayerWalk:
    """Iterating gives each matrix of `encodings`. `unreached` then has the experts that got no token."""

    def __init__(self, model: StoredModel, encodings: Mapping[ModelMatrix, Encoding], windows: np.ndarray) -> None:
        self.model, self.encodings, self.windows = model, encodings, windows
        self.unreached: dict[int, list[int]] = {}  # by layer
        self._dampings: dict[str, float] = {}  # the latest for each input

    def __iter__(self) -> Iterator[Result]:
        model, by_layer = self.model, defaultdict(list)
        for matrix in self.encodings:
            by_layer[matrix.layer].append(matrix)
        outer = {matrix.role: matrix for matrix in by_layer.pop(None, [])}
        head = outer.pop("embedding" if is_tied(model) else "head", None)  # which waits for its inputs
        self.exact = self.actual = LayerRange(model, range(0), embeds=True)(self.windows)["hidden"]
        for embedding in outer.values():
            yield (result := uncalibrated(embedding, self.encodings[embedding]))
            changed = with_tensors(model, None, {"embedding": result[1][0]})
            self.actual = LayerRange(changed, range(0), embeds=True)(self.windows)["hidden"]
            del result, changed
        for number in range(len(model.layers) if head else max(by_layer, default=-1) + 1):  # type: ignore[type-var,operator]
            yield from self._layer(number, by_layer[number])
        if head:
            yield self._head(head)

    def _layer(self, number: int, matrices: Sequence[ModelMatrix]) -> Iterator[Result]:
        in_formats = [matrix for matrix in matrices if isinstance(self.encodings[matrix], Format)]
        results = [uncalibrated(matrix, self.encodings[matrix]) for matrix in matrices if matrix not in in_formats]

        def actual(*names: str) -> dict[str, np.ndarray]:
            model = with_stored(self.model, number, {each.name: each for _, tensors in results for each in tensors})
            return taps_of(model, number, self.actual, names, a8=True)

        names = {matrix.input for matrix in in_formats if not matrix.input.startswith("expert")}
        # A norm after such a matrix hides what the hidden states lack. It is then fitted to the source's own outputs.
        summed = {name for name in _SUMS if f"{name}_norm" not in self.model.layers[number]}
        exact = taps_of(self.model, number, self.exact, ["hidden", "attended", *sorted(names - summed)])
        for name, readers in groupby(in_formats, lambda matrix: matrix.input):
            with naming(group := list(readers)):
                if name.startswith("expert"):
                    results += self._experts(number, name, group, **actual(name, "experts", "shares"))
                elif name not in _SUMS:
                    results += self._fitted(number, group, exact.pop(name))
                elif name not in summed:
                    wanted = exact.pop(name) @ group[0].weights().astype(np.float32).T
                    results += self._fitted(number, group, actual(name)[name], wanted)
                else:
                    before, after = _SUMS[name]
                    taps = {"input": self.actual.reshape(exact[after].shape)} | actual(name, *{before} - {"input"})
                    results += self._fitted(number, group, *self._lacking(number, name, taps, exact[after]))
                    del taps
        self.exact, self.actual = (taps["hidden"].reshape(self.exact.shape) for taps in (exact, actual("hidden")))
        yield from results

    def _lacking(
        self, number: int, name: str, actual: Mapping[str, np.ndarray], exact: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A matrix's inputs, and the outputs that would make the hidden states `exact`.

        Later layers see each token's hidden state through a norm, so a token counts less the larger that is.
        """
        wanted = (exact - actual[_SUMS[name][0]]) / np.float32(self.model.config.layers[number].residual_scale)
        if bias := self.model.layers[number].get(f"{name}_bias"):
            wanted -= bias.values()
        sizes = np.linalg.norm(exact, axis=1, keepdims=True)
        shares = 1 / np.maximum(sizes / (np.median(sizes) or 1), 0.5)
        return np.multiply(actual[name], shares, out=actual[name]), wanted * shares

    def _goal(self, matrix: ModelMatrix, expert: int = 0) -> Goal:
        fmt = self.encodings[matrix]
        assert isinstance(fmt, Format)
        return Goal(fmt, matrix.weights(expert))

    def _damping(self, number: int, name: str, inputs: InputStatistics, goals: Sequence[Goal]) -> float:
        if name not in self._dampings or number < _SEARCHED_LAYERS or not number % _SEARCHED_LAYERS:
            self._dampings[name] = best_damping(inputs, goals, self._dampings.get(name, DAMPING))
        return _for_other_texts(self._dampings[name])

    def _fitted(
        self, number: int, group: Sequence[ModelMatrix], x: np.ndarray, wanted: np.ndarray | None = None
    ) -> Iterator[Result]:
        """`wanted` has the outputs of a group of one, if they are not those of its own weights."""
        inputs, goals = InputStatistics.of(x), list(map(self._goal, group))
        if wanted is not None:
            goals = [goal._replace(shortfall=Shortfall.of(goal.weights, x, inputs, wanted)) for goal in goals]
        damping = self._damping(number, group[0].input, inputs, goals)
        for matrix, goal, blocks in zip(group, goals, calibrated(inputs, goals, damping), strict=True):
            yield matrix, list(matrix.stored(goal.fmt, [blocks]))

    def _experts(
        self,
        number: int,
        name: str,
        group: list[ModelMatrix],
        experts: np.ndarray,
        shares: np.ndarray,
        **taps: np.ndarray,
    ) -> Iterator[Result]:
        """A token counts by its expert's share. The two models route differently, so no shortfall can be measured."""
        x, counts = taps[name], np.bincount(experts.ravel(), minlength=group[0].count)
        is_shared = x.ndim == 2  # all experts read the same columns, so one with few tokens can learn from the others'
        borrowed = x.T @ x * np.float32(_BORROWED_TOKENS * x.shape[1] / len(x) * np.mean(shares**2)) if is_shared else 0

        def inputs_of(expert: int) -> InputStatistics:
            tokens, slots = np.nonzero(experts == expert)
            own = InputStatistics.of((x[tokens] if is_shared else x[tokens, slots]) * shares[tokens, slots, None])
            return own._replace(gram=own.gram + borrowed)

        if not counts.all():
            self.unreached[number] = np.flatnonzero(counts == 0).tolist()
        reached = np.argsort(counts, kind="stable")[np.count_nonzero(counts == 0) :]
        typical = int(reached[len(reached) // 2])
        goals = [self._goal(matrix, typical) for matrix in group]
        damping = self._damping(number, name, inputs_of(typical), goals)
        pieces = []
        for expert, count in enumerate(counts):
            own = max(damping, min(damping * counts[typical] / max(count, 1), DAMPINGS[-1]))  # more for fewer tokens
            pieces.append(list(calibrated(inputs_of(expert), [self._goal(matrix, expert) for matrix in group], own)))
        for matrix, blocks in zip(group, zip(*pieces, strict=True), strict=True):
            yield matrix, list(matrix.stored(self.encodings[matrix], blocks))

    def _head(self, matrix: ModelMatrix) -> Result:
        if not isinstance(fmt := self.encodings[matrix], Format):
            return uncalibrated(matrix, fmt)
        x = taps_of(self.model, None, self.actual, ["head"])["head"]
        if fmt.bits_per_weight >= _FINE_BITS:
            return uncalibrated(matrix, fmt, np.square(x).mean(0, keepdims=True))
        with naming([matrix]):
            inputs, goals = InputStatistics.of(x), [self._goal(matrix)]
            damping = _for_other_texts(best_damping(inputs, goals))
            return matrix, list(matrix.stored(fmt, list(calibrated(inputs, goals, damping))))
