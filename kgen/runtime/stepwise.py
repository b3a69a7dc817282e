"""Runs an execution plan on any backend, with one call from Python for each of its kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

from kgen.ir.arena import ALIGNMENT
from kgen.ir.plan import ExecutionPlan, SizedPlan
from kgen.ir.problem import Choice
from kgen.runtime.backend import Backend, LoadedLayer
from kgen.runtime.memory import Memory
from kgen.runtime.recent import Recent
from kgen.runtime.selection import select
from kgen.runtime.views import address, part

RUNS_KEPT = 256


class Stepwise:
    """It selects and loads kernels for each set of sizes, and keeps the most recent."""

    def __init__(
        self, backend: Backend, plan: ExecutionPlan, layers: Sequence[LoadedLayer], pinned: Mapping[int, Choice]
    ) -> None:
        self.backend, self.plan, self.layers, self.pinned = backend, plan, layers, pinned
        self._runs: Recent[tuple[int, ...], StepwiseRun] = Recent(RUNS_KEPT)

    def at(self, sizes: Sequence[int]) -> "StepwiseRun | None":
        if (run := self._runs.get(sizes := tuple(sizes))) is None and (sized := self.plan.at(sizes)):
            run = self._runs.keep(sizes, StepwiseRun(self, sized))
        return run


class StepwiseRun:
    """Its workspace holds the arena, and then the workspace that all its kernels share."""

    def __init__(self, owner: Stepwise, plan: SizedPlan) -> None:
        chosen = [
            select(owner.backend, owner.layers[c.layer], c.problem, owner.pinned.get(c.layer)) for c in plan.calls
        ]
        self.choices, self.launchers = [choice for choice, _ in chosen], [launcher for _, launcher in chosen]
        self._plan, self.output_shapes = plan, {name: shape for name, (_, shape) in plan.outputs.items()}
        self._arena_bytes = plan.arena_bytes and plan.arena_bytes + ALIGNMENT
        self.workspace_bytes = self._arena_bytes + max((each.workspace_bytes for each in self.launchers), default=0)
        slices = [pair for call in plan.calls for pair in call.slices.items()]
        self._takes_all = all(name == own.key and not own.offset for name, own in slices)
        self._takes_all &= len(plan.calls) == 1 and not plan.loops
        self._dtypes = [(name, own.dtype) for name, own in slices]  # a model may read a tensor's bits as another type

    def direct(self) -> None:
        return None

    def __call__(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any], workspace: Any, memory: Memory) -> None:
        if self._takes_all:
            tensors = {**inputs, **outputs}
            if all(tensors[name].dtype == dtype for name, dtype in self._dtypes):
                memory.run(self.launchers[0], tensors, workspace)
                return
        if not self.launchers:
            return
        whole = memory.scratch(self.workspace_bytes) if workspace is None else workspace
        arena = part(whole, -address(whole) % ALIGNMENT, self._plan.arena_bytes)
        rest = part(whole, self._arena_bytes, self.workspace_bytes - self._arena_bytes)
        spaces: dict = {"input": inputs, "output": outputs, "constant": self._plan.constants, "arena": [arena]}
        for number, call in self._plan.unrolled():
            tensors = {
                name: part(spaces[own.space][own.key], own.offset, own.bytes, own.dtype)
                for name, own in call.slices.items()
            }
            memory.run(self.launchers[number], tensors, rest)
