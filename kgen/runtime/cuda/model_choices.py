"""Picks each call's CUDA kernels so that a new batch need not wait for a compiler.

The best tile follows the number of rows. So the first sizes also load the defaults for far smaller and far larger
ones, and later sizes take the best of what is loaded.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import cast

from kgen.emitters.cuda.schedule.launches import CudaKernel, LaunchSequence
from kgen.ir.plan import ExecutionPlan
from kgen.ir.problem import Choice, Problem
from kgen.runtime import records
from kgen.runtime.backend import Backend, LoadedLayer
from kgen.runtime.cuda.plan import CudaPlan
from kgen.runtime.selection import records_key, select

Launches = Callable[..., LaunchSequence]  # of a layer, a problem and a choice

_FAR = 64


class Chooser:
    def __init__(
        self, backend: Backend, launches: Launches, plan: ExecutionPlan, layers: Sequence[LoadedLayer]
    ) -> None:
        self._backend, self._launches, self._plan, self._layers = backend, launches, plan, layers
        self._loaded: dict[LoadedLayer, set[CudaKernel]] = {}

    def choose(self, sizes: Sequence[int]) -> list[tuple[Choice, CudaPlan]]:
        """For each call that has something to write."""
        calls = self._calls(sizes)
        fresh = {layer for layer, _ in calls if layer not in self._loaded}
        chosen = [self._load(layer, own, None if layer in fresh else self._ready(layer, own)) for layer, own in calls]
        for far in self._far_sizes(sizes) if fresh else ():
            for layer, problem in self._calls(far):
                if layer in fresh:
                    self._load(layer, problem, None)
        return chosen

    def _calls(self, sizes: Sequence[int]) -> list[tuple[LoadedLayer, Problem]]:
        problems = self._plan.problems_at(sizes).items()
        return [(self._layers[self._plan.calls[number].layer], problem) for number, problem in problems]

    def _far_sizes(self, sizes: Sequence[int]) -> Iterator[list[int]]:
        small = [max(size // _FAR, 1) for size in sizes]
        large = [size * (1 if index else _FAR) for index, size in enumerate(sizes)]
        return (far for far in (small, large) if far != list(sizes) and self._plan.holds(far))

    def _ready(self, layer: LoadedLayer, problem: Problem) -> Choice | None:
        """The best candidate whose kernels are loaded, unless tuning has found a winner."""
        choices, loaded = self._backend.candidates(layer, problem), self._loaded[layer]
        if len(choices) == 1 or records.lookup(records_key(self._backend, layer, problem), problem):
            return None
        return next((c for c in choices if loaded.issuperset(self._launches(layer, problem, c).kernels)), None)

    def _load(self, layer: LoadedLayer, problem: Problem, pinned: Choice | None) -> tuple[Choice, CudaPlan]:
        choice, launcher = select(self._backend, layer, problem, pinned)
        self._loaded.setdefault(layer, set()).update(self._launches(layer, problem, choice).kernels)
        return choice, cast(CudaPlan, launcher)
