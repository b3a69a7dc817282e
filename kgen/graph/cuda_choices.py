"""Picks each call's CUDA kernels so that a new batch need not wait for a compiler.

The best tile follows the number of rows. So the first table also loads the defaults for far smaller and far larger
sizes, and later tables take the best of what is loaded.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from kgen.emitters.cuda.schedule.launches import CudaKernel, LaunchSequence
from kgen.errors import TensorError
from kgen.graph.execution import ExecutionPlan, call_shapes
from kgen.graph.lowering.placement import PlacedLayer
from kgen.graph.program import LoweredGraph
from kgen.graph.runners import loaded
from kgen.ir.problem import Choice
from kgen.runtime import records
from kgen.runtime.cuda.backend import CudaBackend
from kgen.runtime.cuda.plan import CudaPlan
from kgen.runtime.selection import select

_FAR = 64


class Chooser:
    def __init__(self, program: LoweredGraph) -> None:
        self._program = program
        self.backend = CudaBackend(None)
        self.layers: dict[PlacedLayer, Any] = {step: loaded(step, self.backend) for step in program.steps}
        self._loaded: dict[PlacedLayer, set[CudaKernel]] = {}

    def choose(self, table: ExecutionPlan) -> list[tuple[Choice, CudaPlan]]:
        """For each call."""
        fresh = dict.fromkeys(call.step for call in table.calls if call.step not in self._loaded)
        chosen = [
            self._load(step, shape, None if step in fresh else self._ready(step, shape))
            for step, shape, _ in table.calls
        ]
        for sizes in self._far_sizes(table.sizes):
            for step in fresh:
                with suppress(TensorError):  # no run can have such sizes either
                    for shape in call_shapes(step, sizes):
                        self._load(step, shape, None)
        return chosen

    def _far_sizes(self, sizes: Mapping[str, int]) -> Iterator[Mapping[str, int]]:
        small = {name: max(size // _FAR, 1) for name, size in sizes.items()}
        large = {name: size * (1 if index else _FAR) for index, (name, size) in enumerate(sizes.items())}
        return (far for far in (small, large) if far != sizes and self._program.fits(far))

    def _ready(self, step: PlacedLayer, shape: Any) -> Choice | None:
        """The best candidate whose kernels are loaded, unless tuning has found a winner."""
        backend, layer = self.backend, self.layers[step]
        choices = backend.candidates(layer, shape)
        if len(choices) == 1 or records.lookup(backend.tuning_key(layer, step.op), shape):
            return None
        return next((c for c in choices if self._loaded[step].issuperset(self._steps(step, shape, c).kernels)), None)

    def _load(self, step: PlacedLayer, shape: Any, pinned: Choice | None) -> Any:
        choice, plan = select(self.backend, self.layers[step], shape, pinned)
        self._loaded.setdefault(step, set()).update(self._steps(step, shape, choice).kernels)
        return choice, plan

    def _steps(self, step: PlacedLayer, shape: Any, choice: Choice) -> LaunchSequence:
        backend, layer = self.backend, self.layers[step]
        return backend.family(layer, shape).launches(layer.packed.facts, shape, backend.device.machine, choice)
