"""`kgen.llm.evaluate`: how far models' predictions are from those of a base, and how large and fast they are."""

import os
import statistics
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from kgen.errors import KgenError, ModelError, out_of_memory
from kgen.llm.layer_range import LayerRange
from kgen.llm.model import load
from kgen.llm.quantization.matrices import matrices_of, vector_sizes
from kgen.llm.stored_model import StoredModel, open_stored
from kgen.llm.text.loading import has_tokenizer, load_tokenizer
from kgen.llm.text.windows import WINDOW, Text, text_windows

StageProgress = Callable[[str, int, int], object]  # of a stage's name, the steps that are done, and their number
ModelName = str | os.PathLike[str]

SCORED_TOKENS = 8192
_FEWEST_TOKENS = 16
_LOGITS_AT_ONCE = 1 << 23
_REPLY, _ROUNDS = 32, 3
_MEMORY_SHARE = 0.75  # that a model may take and still be loaded whole to be timed


class ModelScore(NamedTuple):
    name: str
    bytes: int  # of its files of weights
    bits_per_weight: float
    tokens: int  # that it was scored on
    perplexity: float
    kl_divergence: float  # the mean over tokens, in nats
    agreement: float  # the share of tokens after which it and the base have one likeliest token
    prompt_speed: float | None = None  # tokens a second
    decode_speed: float | None = None


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=-1, keepdims=True))
    return shifted


def divergences(base: np.ndarray, other: np.ndarray) -> np.ndarray:
    """For each row of two arrays of log-probabilities."""
    return (np.exp(base) * (base - other)).sum(axis=-1)


def evaluate(
    models: ModelName | Iterable[ModelName],
    against: ModelName,
    text: Text,
    *,
    tokens: int = SCORED_TOKENS,
    window: int = WINDOW,
    speed: bool = True,
    target: str | None = None,
    a8: bool = True,
    progress: StageProgress | None = None,
) -> list[ModelScore]:
    """One for each model, in order, and last for the base. `text` is the path of a file, or a list of tokens.

    Models are scored a layer at a time. With `speed`, each that fits in memory is then loaded whole and timed.
    """
    given = [models] if isinstance(models, str | os.PathLike) else list(models)
    names = [str(os.fspath(name)) for name in (*given, against)]
    *others, base = map(open_stored, names)
    windows, show = text_windows(base, text, tokens, _FEWEST_TOKENS, window), progress or (lambda *_: None)
    for name, model in zip(names, others, strict=False):
        _check_alike(name, model, base, windows)

    def run(model: StoredModel, layers: range, **ends: bool) -> LayerRange:
        return LayerRange(model, layers, target=target, a8=a8, kv_cache="f16", **ends)  # type: ignore[arg-type]

    def predictions(name: str, model: StoredModel) -> _Predictions:
        hidden = run(model, range(0), embeds=True)(windows)["hidden"]
        for number in range(len(model.layers)):
            hidden = run(model, range(number, number + 1))(hidden)["hidden"]
            show(f"Layers of {name}", number + 1, len(model.layers))
        return _Predictions(name, hidden, run(model, range(0), predicts=True))

    try:
        exact, results = predictions(names[-1], base), []
        for name, model in zip(names, (*others, base), strict=True):
            scores = _scores(exact if model is base else predictions(name, model), exact, windows, model, show)
            results.append(ModelScore(name, model.files.nbytes, _bits_per_weight(model), windows.size, *scores))
        del exact
        for index, model in enumerate((*others, base) if speed else ()):
            if model.files.nbytes < _MEMORY_SHARE * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"):
                prompt, decode = _speeds(model, windows[0], target, a8)
                results[index] = results[index]._replace(prompt_speed=prompt, decode_speed=decode)
            show("Timing models", index + 1, len(results))
    except MemoryError as error:
        raise out_of_memory("evaluating these models", error) from None
    return results


def _check_alike(name: str, model: StoredModel, base: StoredModel, windows: np.ndarray) -> None:
    if model.vocabulary != base.vocabulary:
        raise ModelError(
            f"{name} has {model.vocabulary} tokens, and the base {base.vocabulary}, so they do not compare"
        )
    if windows.shape[1] > model.trained_context:
        raise KgenError(f"{name} has a context of {model.trained_context} tokens. Give a window of at most that")
    if has_tokenizer(model.files) and has_tokenizer(base.files):
        ours, theirs = (load_tokenizer(each.files).decode(windows[0]).split() for each in (model, base))
        if ours != theirs:
            raise ModelError(f"{name} has another tokenizer than the base, so they do not compare")


def _bits_per_weight(model: StoredModel) -> float:
    (weights, size), matrices = vector_sizes(model, in_gguf=False), matrices_of(model)
    size += sum(matrix.bytes_in(matrix.encoding) for matrix in matrices)
    return 8 * size / (weights + sum(matrix.size for matrix in matrices))


class _Predictions(NamedTuple):
    name: str
    hidden: np.ndarray  # after the last layer
    head: LayerRange

    def of(self, window: int, rows: slice) -> np.ndarray:
        logits = self.head(self.hidden[None, window, rows])["logits"][0]
        if not np.isfinite(logits).all():
            raise ModelError(f"{self.name} gives logits that are not finite. Are its weights damaged?")
        return log_softmax(logits)


def _scores(
    own: _Predictions, base: _Predictions, windows: np.ndarray, model: StoredModel, progress: StageProgress
) -> tuple[float, float, float]:
    """The perplexity is of each token but a window's first. The other two are of what follows every token."""
    step, loss, divergence, agreed = max(_LOGITS_AT_ONCE // model.vocabulary, 1), 0.0, 0.0, 0
    for number, window in enumerate(windows):
        for rows in (slice(first, first + step) for first in range(0, len(window), step)):
            ours, following = own.of(number, rows), window[1:][rows]
            theirs = ours if own is base else base.of(number, rows)
            loss -= ours[np.arange(len(following)), following].sum(dtype=np.float64)
            divergence += divergences(theirs, ours).sum(dtype=np.float64)
            agreed += int(np.count_nonzero(ours.argmax(axis=1) == theirs.argmax(axis=1)))
        progress(f"Scoring {own.name}", number + 1, len(windows))
    with np.errstate(over="ignore"):
        perplexity = float(np.exp(loss / windows[:, 1:].size))
    return perplexity, max(float(divergence), 0) / windows.size, agreed / windows.size


def _speeds(model: StoredModel, window: np.ndarray, target: str | None, a8: bool) -> list[float]:
    """The end of a window is fed token by token. The first round, which plans and compiles, is not counted."""
    sequence, rates = load(model, target, a8).sequence(), []
    prompt, reply = np.split(window, [len(window) - min(_REPLY, len(window) // 2)])
    for _ in range(_ROUNDS + 1):
        sequence.truncate(0)
        start = time.perf_counter()
        sequence.feed(prompt)
        middle = time.perf_counter()
        for token in reply[:, None]:
            sequence.feed(token)
        rates.append((len(prompt) / (middle - start), len(reply) / (time.perf_counter() - middle)))
    return [statistics.median(each) for each in zip(*rates[1:], strict=True)]
