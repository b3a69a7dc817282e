"""An op's constants, packed for each of its stages."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kgen.emitters.matrices import is_wide
from kgen.emitters.target import PackedLayer
from kgen.ir.attributes import Attributes
from kgen.ir.axes import matrix_form, matrix_order
from kgen.ir.binding import summed_last
from kgen.ir.blocks import stored_parts
from kgen.ir.op import Op
from kgen.ir.plan import OpStage
from kgen.ir.problem import Strided
from kgen.ir.shapes import Dims
from kgen.ir.split import TEMPORARY, split
from kgen.runtime import checks
from kgen.runtime.backend import Backend, LoadedLayer

_GROUPS = ("values", "deferred")


@dataclass(frozen=True, eq=False)
class PackedOp:
    """All that `prepare` keeps. Nothing changes it, so copies of a prepared op share it."""

    backend: Backend
    attributes: Attributes
    layers: tuple[LoadedLayer, ...]  # one for each stage
    shapes: Mapping[str, Dims]  # of the constants that the layers hold
    values: Mapping[str, np.ndarray]  # that calls are checked by: zero points, indices, and the extremes of weights
    deferred: Mapping[str, np.ndarray]  # constants that no layer can hold, and that join each call

    def stages(self, op: Op) -> tuple[OpStage, ...]:
        return split(op, frozenset(self.shapes), self.backend.fuses)

    def stored(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """As values that JSON holds, and arrays on the host."""
        packed = [self.backend.unload(layer) for layer in self.layers]
        groups = {group: getattr(self, group) for group in _GROUPS}
        groups |= {f"packed{stage or ''}": each.arrays for stage, each in enumerate(packed)}
        arrays = {f"{group} {name}": array for group, own in groups.items() for name, array in own.items()}
        stages = [{"family": p.family, "facts": p.facts, "shapes": p.shapes, "is_dense": p.is_dense} for p in packed]
        for stage, each in zip(stages, packed, strict=True):
            stage |= {"machine": each.machine} if each.machine != self.backend.machine else {}
        return {"version": 2, "shapes": self.shapes, "stages": stages}, arrays

    @staticmethod
    def restored(
        backend: Backend, op: Op, attributes: Attributes, state: Mapping[str, Any], arrays: Mapping[str, np.ndarray]
    ) -> PackedOp:
        """From what `stored` gave. Raises Unusable if the backend's device cannot run that packing."""

        def group(name: str) -> dict[str, np.ndarray]:
            return {key.partition(" ")[2]: array for key, array in arrays.items() if key.partition(" ")[0] == name}

        state = _with_tuples(state)
        pairs = enumerate(zip(split(op, frozenset(state["shapes"]), backend.fuses), state["stages"], strict=True))
        layers = []
        for number, (stage, own) in pairs:
            packed = PackedLayer(arrays=group(f"packed{number or ''}"), **{"machine": backend.machine, **own})
            backend.check(stage.op, packed, attributes)
            layers.append(backend.load(stage.op, packed))
        return PackedOp(backend, attributes, tuple(layers), state["shapes"], *map(group, _GROUPS))


def _with_tuples(value: Any) -> Any:
    """What JSON made lists of."""
    if isinstance(value, Mapping):
        return {name: _with_tuples(item) for name, item in value.items()}
    return tuple(map(_with_tuples, value)) if isinstance(value, list | tuple) else value


def pack_op(backend: Backend, op: Op, constants: Mapping[str, Any], attributes: Attributes) -> PackedOp:
    given = checks.check_given(op, constants, attributes)
    values = {slot.name for slot in op.input_slots if slot.role == "zero_point" or (op.index and slot == op.index.slot)}
    known = {name: array.copy() for name, array in given.arrays.items() if name in values}
    if is_wide(op):
        operands = (name for name in (op.x.name, op.w.name) if name in given.arrays and given.arrays[name].size)
        known |= {name: np.array([given.arrays[name].min(), given.arrays[name].max()]) for name in operands}

    deferred = {}
    while True:
        stages = split(op, frozenset(given.shapes), backend.fuses)
        if not (names := {name for stage in stages for name in _unheld(backend, stage, given)}):
            break
        for name in names:
            deferred[name] = given.arrays.pop(name).copy()
            del given.shapes[name]
    taken = {name for stage in stages for name in stage.slots.values()}
    for tensor in op.formatted:
        if tensor.name in given.blocks and tensor.parts[0].name in taken:
            parts = stored_parts(tensor, given.shapes[tensor.name], given.blocks[tensor.name])
            given.arrays.update(parts)
            given.shapes.update((name, array.shape) for name, array in parts.items())

    layers = []
    for stage in stages:
        own = checks.kernel_constants(stage.op, stage.slots, given, attributes)
        layers.append(backend.load(stage.op, backend.pack(stage.op, own, _is_strided(stage, given.shapes))))
    return PackedOp(backend, attributes, tuple(layers), given.shapes, known, deferred)


def _is_strided(stage: OpStage, constants: Collection[str]) -> bool:
    """Whether a dense family would do badly: it holds no constant that varies along M, and transposes no temporary."""
    op, form = stage.op, matrix_form(stage.op)
    if form is None:
        return False
    temporaries = (slot for slot in op.input_slots if stage.slots[slot.name].startswith(TEMPORARY))
    by_row = (stage.slots[slot.name] for slot in form.input_slots if "M" in slot.layout)
    return any(name in constants for name in by_row) or any(matrix_order(op, s, 2) == (1, 0) for s in temporaries)


def takes_dense(backend: Backend, stage: OpStage, constants: Collection[str]) -> bool:
    """Whether the stage goes to a family for dense matrices, if these tensors of the whole op are constants."""
    own = [name for name, outer in stage.slots.items() if outer in constants]
    return backend.takes_dense(stage.op, own, _is_strided(stage, constants))


def _unheld(backend: Backend, stage: OpStage, given: checks.GivenConstants) -> list[str]:
    """A dense family holds nothing that varies along the rows, and only a GEMM's weights are put in another order."""
    op, form = stage.op, matrix_form(stage.op)
    if op.is_gemm and not form and takes_dense(backend, stage, given.shapes):
        rows = {*op.x.layout, *(op.index.layout if op.index else ())} - set(op.w.layout)
        names = [stage.slots[slot.name] for slot in op.input_slots if rows.intersection(slot.layout)]
        return [name for name in names if name in given.arrays]
    if form and takes_dense(backend, stage, given.shapes):
        names = [stage.slots[slot.name] for slot in form.input_slots if "M" in slot.layout]
        return [name for name in names if name in given.arrays]
    slots = {stage.slots[slot.name]: slot for slot in op.input_slots if not (op.is_gemm and slot == op.w.slot)}
    held = slots.keys() & given.arrays.keys()
    return [name for name in held if summed_last(op, slots[name], Strided.dense(given.shapes[name]))]
