"""The launches that make x ready for GEMMs. What several of those need is done once, and before all of them."""

from typing import NamedTuple

from kgen.emitters.cuda.packing.weight_tiles import DEPTH
from kgen.emitters.cuda.schedule.format_tiles import FormatTiles, MmaOperand, SplitTiles, StagedX
from kgen.emitters.cuda.schedule.launches import (
    INDEX_FLAG,
    NOTHING,
    Argument,
    BufferArgument,
    Launch,
    LaunchWriter,
    Scalar,
    ceil_div,
    launch_of,
    round_up,
)
from kgen.emitters.cuda.schedule.problem import DenseCall
from kgen.emitters.cuda.schedule.tiles import RUN, GroupTiles, StageTiles
from kgen.spec.dtypes import FLOATS, U8

Arguments = dict[str, Argument]

_ROUTE_BYTES = 12
_BLOCKS_EACH = 4  # for each multiprocessor, from which on a row is not divided among blocks


class _Pass(NamedTuple):
    """What the copies that one launch makes of x have in common."""

    group: int
    padded_group: int
    depth: int
    columns: str
    tile_m: int  # of sorted rows, or 0


class Staging:
    def __init__(self, writer: LaunchWriter) -> None:
        self._writer = writer
        self._launches: list[Launch] = []
        self._routes: dict[int, Arguments] = {}
        self._bytes: dict[tuple[int, bool, bool], tuple[BufferArgument, BufferArgument]] = {}
        self._splits: dict[_Pass, tuple[DenseCall, dict[tuple[StagedX, int], Arguments]]] = {}

    def launches(self) -> list[Launch]:
        return [*self._launches, *(self._split_launch(key, *value) for key, value in self._splits.items())]

    def routes(self, problem: DenseCall, tile_m: int) -> Arguments:
        """What a GEMM finds its tiles' experts and rows by."""
        tables = self._tables(problem, tile_m)
        return {name: tables[name] for name in ("routes", "tile_count") if tables}

    def _tables(self, problem: DenseCall, tile_m: int) -> Arguments:
        """The arguments of the kernels that sort rows."""
        routing, reserve = problem.routing, self._writer.reserve
        if routing is None:
            return {}
        if tile_m not in self._routes:
            rows = problem.sorted_rows(tile_m)
            tables: Arguments = {"routes": reserve(rows * _ROUTE_BYTES), "tile_count": reserve(4)}
            tables["places"] = NOTHING if routing.is_lone else reserve(routing.rows * 4)
            tables |= {"ids": BufferArgument(routing.ids), "index_flag": BufferArgument(INDEX_FLAG)}
            tables |= {"extent": routing.experts, "slot_count": routing.rows, "sorted_rows": rows, "tile_m": tile_m}
            self._routes[tile_m] = tables | {"uses": routing.slots // routing.x_slots}
            if not routing.is_lone:
                grid = {"blocks": routing.experts, "threads": GroupTiles.threads}
                self._launches.append(launch_of("group_rows", problem.machine.arch, GroupTiles(), tables, **grid))
        return self._routes[tile_m]

    def _in_place(self, problem: DenseCall) -> BufferArgument:
        self._writer.aligned_slots.append(problem.op.x.name)
        return BufferArgument(problem.op.x.name)

    def as_rows(self, problem: DenseCall, tile_m: int, flip: bool) -> tuple[BufferArgument, BufferArgument]:
        """For plain weights: x in aligned rows, and its row sums if the epilogue needs them."""
        x, dtype, pitch = problem.op.x, problem.dense_types[0], problem.row_bytes
        if x.dtype in FLOATS and (problem.x_is_changed or x.dtype != dtype):
            copy = StagedX(MmaOperand(dtype, problem.planes[0], scaled=False, rounds_levels=False))
            staged = self._split(problem, copy, tile_m, pitch // dtype.size, RUN, RUN)["x"]
            assert isinstance(staged, BufferArgument)
            return staged, NOTHING
        key = (tile_m if problem.routing else 0, flip, problem.folding.row_sums)
        if key not in self._bytes:
            self._bytes[key] = self._stage_rows(problem, tile_m, flip)
        return self._bytes[key]

    def _stage_rows(self, problem: DenseCall, tile_m: int, flip: bool) -> tuple[BufferArgument, BufferArgument]:
        x, pitch, reserve = problem.op.x, problem.row_bytes, self._writer.reserve
        size, tables = problem.shape.k * x.dtype.size, self._tables(problem, tile_m)
        staged = reserve(problem.sorted_rows(tile_m) * pitch) if flip or tables or pitch != size else NOTHING
        row_sums = reserve(problem.shape.m * 4) if problem.folding.row_sums else NOTHING
        if staged.name or row_sums.name:
            tiles = StageTiles(bool(tables))
            arguments: Arguments = {"x": BufferArgument(x.name), "staged": staged, "row_sums": row_sums, **tables}
            arguments |= {"size": size, "pitch": pitch, "flip": int(flip), "is_signed": int(x.dtype != U8)}
            grid = {"blocks": problem.x_rows, "threads": tiles.threads}
            self._launches.append(launch_of("stage_rows", problem.machine.arch, tiles, arguments, **grid))
        return staged if staged.name else self._in_place(problem), row_sums

    def as_planes(self, problem: DenseCall, tiles: FormatTiles, terms: int = 1) -> tuple[Arguments, int]:
        """For weight tiles: `x` as planes of rows that are spaced like the weights, any `x_scales`, and the depth."""
        layout, operand, k = tiles.layout, tiles.operand, problem.shape.k
        is_ready = problem.op.x.dtype == operand.dtype and layout.group == layout.padded_group and k % RUN == 0
        if is_ready and not problem.x_is_changed:
            return {"x": self._in_place(problem)}, k
        copy, depth = StagedX(operand, layout.sub_block * operand.scaled, terms), layout.weight_tiles(k) * DEPTH
        groups = (layout.group, layout.padded_group) if layout.group != layout.padded_group else (RUN, RUN)
        return self._split(problem, copy, tiles.tile_m, depth, *groups), depth

    def _split(
        self, problem: DenseCall, copy: StagedX, tile_m: int, depth: int, group: int, padded_group: int
    ) -> Arguments:
        key = _Pass(group, padded_group, depth, problem.columns, tile_m if self._tables(problem, tile_m) else 0)
        copies, reserve = self._splits.setdefault(key, (problem, {}))[1], self._writer.reserve
        if (own := (copy, tile_m * copy.operand.scaled)) not in copies:
            rows, operand = problem.sorted_rows(tile_m), copy.operand
            copies[own] = {"x": reserve(operand.planes * rows * operand.row_bytes(depth))}
            if operand.scaled:
                copies[own]["x_scales"] = reserve(depth // copy.sub_block * copy.terms * round_up(rows, tile_m) * 4)
            elif operand.block_scales and problem.op.x.compute.row_scale:
                copies[own]["x_scales"] = reserve(rows * 4)
        return copies[own]

    def _split_launch(self, key: _Pass, problem: DenseCall, copies: dict[tuple[StagedX, int], Arguments]) -> Launch:
        x, fused, tables = problem.op.x, problem.fused, self._tables(problem, key.tile_m)
        prologue, staged = fused.prologue if fused else None, tuple(copy for copy, _ in copies)
        geometry = (key.group, key.padded_group, x.compute_block, x.compute)
        tiles = SplitTiles(x.dtype, *geometry, staged, prologue, bool(key.columns), bool(tables))
        # Where experts sort their columns differently, each slot has a row of its own.
        rows = problem.shape.m if key.columns else problem.x_rows
        parts = ceil_div(max(key.depth, 1), tiles.threads * RUN)
        if tiles.reads_row_twice:
            parts = min(parts, ceil_div(_BLOCKS_EACH * problem.machine.multiprocessors, rows))
        arguments: Arguments = {"k": fused.x_k if fused else problem.shape.k, "depth": key.depth, "parts": parts}
        arguments |= {"sorted_rows": problem.shape.m, **tables}
        if key.columns:
            arguments |= {"columns": BufferArgument(key.columns), "sorted_k": problem.shape.k}
        for slot in tiles.slots:
            arguments[f"{slot.name}_data"] = BufferArgument(slot.name if prologue else x.name)
            if not slot.layout:
                arguments[f"{slot.name}_value"] = Scalar(slot.name)
        for number, ((_, tile_m), buffers) in enumerate(copies.items()):
            arguments |= {f"{name}{number}": buffer for name, buffer in buffers.items()}
            arguments |= {f"tile_m{number}": tile_m} if tile_m else {}
        return launch_of("split_x", problem.machine.arch, tiles, arguments, blocks=rows * parts, threads=tiles.threads)
