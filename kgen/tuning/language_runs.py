"""One pass of a language model, for looking into and timing."""

import statistics
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

import kgen.llm
from kgen.errors import KgenError, ModelError
from kgen.graph.model import ModelPlan
from kgen.llm.model import CHUNK
from kgen.llm.passes import Span
from kgen.runtime.tensors import to_host
from kgen.spec.document import brief, suggest
from kgen.tuning.model_runs import ModelRun

PASS_SIZES = {"tokens": 1, "sequences": 1, "past": 0}  # as `--shape` names them, each with its least and its default

_MOST_FEEDS = 31


def pass_sizes(text: str) -> dict[str, int]:
    """Such as `tokens=1,sequences=8,past=500`: each sequence holds `past` tokens, and is fed `tokens` more."""
    sizes = dict(PASS_SIZES)
    for name, _, value in (item.partition("=") for item in text.replace(" ", "").split(",")):
        if name not in sizes:
            raise KgenError(f"a language model has no size {brief(name)}. {suggest(name, sizes)}")
        if not (value.isascii() and value.isdigit() and len(value) < 10 and int(value) >= PASS_SIZES[name]):
            raise KgenError(f"--shape gives {name} as {brief(value)}; expected a whole number from {PASS_SIZES[name]}")
        sizes[name] = int(value)
    if sizes["tokens"] * sizes["sequences"] > CHUNK:
        raise KgenError(f"a pass has at most {CHUNK} tokens in all its sequences. A longer feed is several passes")
    return sizes


class LanguageRun(ModelRun):
    """Its tokens are random. Its feed has a copy of the KV cache, on the host."""

    def __init__(
        self, model: kgen.llm.LanguageModel, path: str, target: str, sizes: Mapping[str, int], load_seconds: float
    ) -> None:
        self.path, self.target, self.load_seconds = path, target, load_seconds
        self.language_model, self.sizes, runner = model, sizes, model.runner
        count, past = sizes["tokens"], sizes["past"]
        if past + count > model.context:
            raise ModelError(f"{path} has a context of {model.context} tokens, which is less than {past + count}")
        tokens = np.random.default_rng(0).integers(0, model.vocabulary, (sizes["sequences"], past + count), np.int32)
        self._sequences, self._tokens = [model.sequence() for _ in tokens], tokens[:, past:]
        model.feed(self._sequences, tokens)
        spans = [Span(sequence._pages, past, count, 1) for sequence in self._sequences]
        inputs, plan_sizes = runner.inputs(self._tokens.ravel(), spans), runner.sizes(spans)
        self.feed = {name: to_host(name, inputs[name]).copy() for name in runner.graph.program.graph.inputs}
        self.shapes = {name: array.shape for name, array in self.feed.items()}
        self.plan = ModelPlan(runner.graph, self.shapes, plan_sizes, runner.plan(plan_sizes))

    def seconds(self) -> float:
        """Of `feed`, from the tokens to the logits."""
        laps: list[float] = []
        while len(laps) < _MOST_FEEDS and sum(laps) < 1:
            for sequence in self._sequences:
                sequence.truncate(self.sizes["past"])
            start = time.perf_counter()
            self.language_model.feed(self._sequences, self._tokens)
            laps.append(time.perf_counter() - start)
        return statistics.median(laps)


def language_runs(path: str, target: str, shapes: Sequence[str], kv_cache: str, a8: bool) -> Iterator[LanguageRun]:
    """With no `shapes`, a prompt and the step that follows it."""
    wanted, start = [pass_sizes(text) for text in shapes], time.perf_counter()
    model = kgen.llm.load(path, target, a8, kv_cache)
    seconds, past = time.perf_counter() - start, min(CHUNK, model.context - 1)
    for sizes in wanted or [PASS_SIZES | {"tokens": max(past, 1)}, PASS_SIZES | {"past": past}]:
        yield LanguageRun(model, path, target, sizes, seconds)
