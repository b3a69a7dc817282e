"""The launches of attention. They follow from sizes alone, so that one CUDA graph serves all lengths and pages."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, get_args

import numpy as np

from kgen.emitters.cuda.schedule.attention.operands import VECTOR
from kgen.emitters.cuda.schedule.attention.tiles import AttentionTiles, MergeTiles
from kgen.emitters.cuda.schedule.launches import (
    INDEX_FLAG,
    NOTHING,
    Argument,
    BufferArgument,
    CudaKernel,
    FieldKind,
    Launch,
    LaunchSequence,
    LaunchWriter,
    Scalar,
    TensorMap,
    ceil_div,
)
from kgen.emitters.cuda.schedule.machine import GpuMachine
from kgen.emitters.cuda.schedule.strided.arguments import MOST_ITEMS
from kgen.errors import TensorError
from kgen.ir.attention import AttentionProblem, caches, is_paged, named, stored_slots
from kgen.ir.op import Slot

_MOST_WINDOW = 2**40  # hides nothing, whatever the positions


@dataclass(frozen=True)
class AttentionCall:
    problem: AttentionProblem
    machine: GpuMachine

    @property
    def group(self) -> int:
        return self.problem.shape.heads // self.problem.shape.kv_heads

    @property
    def outers(self) -> int:
        """What a cache's outer axis counts: pages, or sequences."""
        return self.problem.extent if is_paged(self.problem.op) else self.problem.shape.batch

    def cache_steps(self, slot: Slot) -> dict[str, int]:
        """In bytes."""
        view, shape = self.problem.view(slot.name), self.problem.shape
        steps = {"outer": view.pick if is_paged(self.problem.op) else view.strides[0]}
        steps |= {"key": view.strides[3], "head": view.strides[4]}
        counts = (self.outers, shape.keys, shape.kv_heads)
        return {name: steps[name] * slot.dtype.size * (n > 1) for name, n in zip(steps, counts, strict=True)}

    @cached_property
    def are_matrices(self) -> bool:
        """Whether TMA can see each cache of floats as a matrix, in which a head's keys are consecutive rows."""
        shape = self.problem.shape
        for tensor, size in zip(caches(self.problem.op), shape[5:7], strict=True):
            steps = self.cache_steps(tensor.slot)
            pitch, start = steps["key"], self.problem.view(tensor.name).offset * tensor.dtype.size
            if not (pitch and self.outers) or min(steps.values()) < 0 or math.gcd(start, *steps.values()) % VECTOR:
                return False
            last = (self.outers - 1) * (steps["outer"] % pitch) + (shape.kv_heads - 1) * (steps["head"] % pitch)
            if last + size * tensor.dtype.size > pitch or max(pitch, self.matrix_rows(tensor.slot)) > MOST_ITEMS:
                return False
        return True

    def matrix_rows(self, slot: Slot) -> int:
        steps, shape = self.cache_steps(slot), self.problem.shape
        outer, head = (steps[name] // steps["key"] for name in ("outer", "head"))
        return (self.outers - 1) * outer + (shape.kv_heads - 1) * head + shape.keys

    def row_tiles(self, tile_m: int) -> int:
        """For one KV head. Paged sequences may each end in a partly filled tile."""
        shape = self.problem.shape
        rows = shape.queries * self.group
        if not is_paged(self.problem.op):
            return shape.batch * ceil_div(rows, tile_m)
        return ceil_div(rows, tile_m) if shape.batch == 1 else rows // tile_m + shape.batch


class _AttentionArguments:
    def __init__(self, call: AttentionCall) -> None:
        self.call, self.problem = call, call.problem
        self.fields: dict[FieldKind, dict[str, Argument]] = {kind: {} for kind in get_args(FieldKind)}
        shape, op = call.problem.shape, call.problem.op
        self.add("int", {"queries": shape.queries, "heads": shape.heads, "value_size": shape.value_size})
        self.tensor("y", op.output.slot, ("batch", "query", "head"))
        if sinks := named(op, "sinks"):
            self.tensor("sinks", sinks.slot)

    def add(self, kind: FieldKind, values: Mapping[str, Argument]) -> None:
        self.fields[kind] |= values

    def start(self, slot: Slot) -> BufferArgument:
        return BufferArgument(slot.name, self.problem.view(slot.name).offset * slot.dtype.size)

    def tensor(self, name: str, slot: Slot, axes: tuple[str, ...] = ()) -> None:
        """`axes` name the first of the problem's."""
        self.add("pointer", {name: self.start(slot)})
        strides = zip(axes, self.problem.view(slot.name).strides, strict=False)
        self.add("long", {f"{name}_{axis}": stride for axis, stride in strides})

    def cache(self, name: str, slot: Slot, row_bytes: int) -> None:
        steps = self.call.cache_steps(slot)
        self.add("pointer", {name: self.start(slot)})
        self.add("long", {f"{name}_{axis}": step for axis, step in steps.items()})
        self.add("int", {f"{name}_bytes": row_bytes, f"{name}_unit": math.gcd(VECTOR, row_bytes, *steps.values())})

    def matrix(self, name: str, slot: Slot, box_rows: int) -> None:
        steps = self.call.cache_steps(slot)
        self.add("map", {name: TensorMap(self.start(slot), self.call.matrix_rows(slot), steps["key"], box_rows)})
        for axis in ("outer", "head"):
            rows, rest = divmod(steps[axis], steps["key"])
            self.add("int", {f"{name}_{axis}_rows": rows, f"{name}_{axis}_bytes": rest})

    def launch(self, skeleton: str, tiles: AttentionTiles | MergeTiles, **grid: Any) -> Launch:
        fields = tuple((name, kind) for kind, group in self.fields.items() for name in group)
        values = {name: value for group in self.fields.values() for name, value in group.items()}
        return Launch(
            CudaKernel(skeleton, self.call.machine.arch, tiles, fields), values, threads=tiles.threads, **grid
        )


def _bits(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def _main_arguments(call: AttentionCall, tiles: AttentionTiles) -> _AttentionArguments:
    arguments, problem, shape, op = _AttentionArguments(call), call.problem, call.problem.shape, call.problem.op
    arguments.tensor("q", op.x.slot, ("batch", "query", "head"))
    for name, tensor, size in zip(tiles.sides, caches(op), shape[5:7], strict=True):
        if tiles.uses_tma:
            arguments.matrix(name, tensor.slot, tiles.tile_n)
        elif not (fmt := tensor.format):
            arguments.cache(name, tensor.slot, size * tensor.dtype.size)
        else:
            for number, (slot, part) in enumerate(zip(stored_slots(tensor), fmt.parts, strict=True)):
                arguments.cache(f"{name}{number}", slot, part.row_bytes(size // fmt.weights))
    for tensor in filter(None, (named(op, name) for name in ("mask", *tiles.tables))):
        arguments.tensor(tensor.name, tensor.slot, ("batch", "query", "head", "key") * (tensor.name == "mask"))
        if not tiles.is_paged:  # it may have no axes, and come by value
            arguments.add("long", {f"{tensor.name}_bits": Scalar(tensor.name)})
    scale = shape.head_size**-0.5 if problem.scale is None else problem.scale
    sizes = {name: getattr(shape, name) for name in ("batch", "keys", "kv_heads", "head_size", "entries")}
    scoring = {"is_causal": int(problem.causal), "scale": _bits(scale), "softcap": _bits(problem.softcap)}
    arguments.add("int", sizes | scoring | {"group": call.group, "row_tiles": call.row_tiles(tiles.tile_m)})
    arguments.add("long", {"window": min(problem.window, _MOST_WINDOW), "extent": problem.extent})
    if tiles.checks_tables:
        arguments.add("pointer", {"index_flag": BufferArgument(INDEX_FLAG)})
    return arguments


def attention_steps(call: AttentionCall, tiles: AttentionTiles, split: int) -> LaunchSequence:
    problem, writer = call.problem, LaunchWriter()
    rows = problem.m * problem.shape.heads
    blocks = call.row_tiles(tiles.tile_m) * problem.shape.kv_heads * split + tiles.checks_tables
    if max(rows, blocks, problem.k) > MOST_ITEMS:
        raise TensorError(f"{problem.op.name} has too many queries or keys for one call on a GPU")
    records = writer.reserve(rows * split * tiles.results.record_floats * 4) if split > 1 else NOTHING
    main, merge = _main_arguments(call, tiles), _AttentionArguments(call)
    for arguments in (main, merge):
        arguments.add("pointer", {"records": records})
        arguments.add("int", {"splits": split})
    writer.steps.append(main.launch("attention/attend", tiles, blocks=blocks, shared_bytes=tiles.shared_bytes))
    if split > 1:
        writer.steps.append(merge.launch("attention/merge", tiles.results, blocks=rows))
    aligned = tuple(tensor.name for tensor in caches(problem.op) if tiles.uses_tma)
    return replace(writer.sequence(), aligned_slots=aligned)
