"""Turns a choice for dense matrices into launches."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from kgen.emitters.cuda.packing.dense import padded
from kgen.emitters.cuda.packing.weight_tiles import DEPTH, ROWS
from kgen.emitters.cuda.schedule import launches as names
from kgen.emitters.cuda.schedule.format_tiles import DecodeTiles, FormatTiles, SplitTiles
from kgen.emitters.cuda.schedule.launches import (
    FIELD_KINDS,
    Argument,
    BufferArgument,
    CudaKernel,
    Gemm,
    Launch,
    LaunchSequence,
    LaunchWriter,
    Scalar,
    TensorMap,
    ceil_div,
    round_up,
)
from kgen.emitters.cuda.schedule.problem import DenseCall
from kgen.emitters.cuda.schedule.stream_k import stream_k
from kgen.emitters.cuda.schedule.tiles import (
    K_BYTES,
    RUN,
    WARP,
    MmaTiles,
    RowTiles,
    WgmmaTiles,
)
from kgen.emitters.offsets import Folding
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.problem import Choice
from kgen.ir.shapes import MAX_SIZE
from kgen.spec.dtypes import U8

_NOTHING = BufferArgument(None)


def epilogue_slots(op: Op, folding: Folding) -> tuple[Slot, ...]:
    """The inputs that an epilogue reads."""
    lowered = epilogue(op, is_matrix=True)
    read = set(lowered.program.loads if lowered.program else ())
    if folding.x_zero_point and op.x.zero_point:
        read.add(op.x.zero_point.name)
    if folding.wide_bias and lowered.bias:
        read.add(lowered.bias.name)
    return tuple(slot for slot in op.input_slots if slot.name in read)


def steps_for(problem: DenseCall, choice: Choice) -> LaunchSequence:
    writer = _DenseWriter(problem)
    match choice.kernel:
        case "stream" | "dynamic":
            writer.elementwise()
        case "decode":
            writer.decode(BufferArgument(problem.op.output.name), problem.shape.k, problem.shape.n, exact=True)
        case "mma_weights":
            writer.mma_weights(choice)
        case "wgmma_weights":
            writer.wgmma_weights(choice)
        case _:
            writer.dense(choice)
    return writer.sequence()


class _DenseWriter(LaunchWriter):
    def __init__(self, problem: DenseCall) -> None:
        super().__init__()
        self.problem = problem
        self.op = problem.op
        self.m, self.n, self.k = problem.shape
        self.row_sums = _NOTHING
        self.offset = BufferArgument(names.OFFSET)

    def launch(
        self, skeleton: str, tiles: Hashable, arguments: dict[str, Argument], finishes: bool = False, **grid: Any
    ) -> None:
        if finishes:
            arguments = self.epilogue_arguments() | arguments
        order = list(FIELD_KINDS)
        arguments = dict(sorted(arguments.items(), key=lambda item: order.index(type(item[1]))))
        fields = tuple((name, FIELD_KINDS[type(value)]) for name, value in arguments.items())
        op, folding = (self.op, self.problem.folding) if finishes else (None, Folding())
        if op and op.format and not skeleton.endswith("_weights"):
            op = replace(op, name="decoded")  # so that all formats share this kernel
        kernel = CudaKernel(skeleton, self.problem.machine.arch, tiles, fields, op, folding)
        self.steps.append(Launch(kernel, arguments, **grid))

    def epilogue_arguments(self) -> dict[str, Argument]:
        op, folding = self.op, self.problem.folding
        arguments: dict[str, Argument] = {"m": self.m, "n": self.n}
        for slot in (*epilogue_slots(op, folding), *op.output_slots):
            arguments[f"{slot.name}_data"] = BufferArgument(slot.name)
            if not slot.layout:
                arguments[f"{slot.name}_value"] = Scalar(slot.name)
        if op.is_gemm and op.x.dtype.is_integer:
            arguments["offsets"] = self.offset
            if folding.x_zero_point:
                arguments["column_sums"] = BufferArgument(names.COLUMN_SUMS)
            if folding.row_sums:
                arguments |= {"row_sums": self.row_sums, "weight_zeros": BufferArgument(names.W_ZERO_POINT)}
        return arguments

    def elementwise(self) -> None:
        run = 16 if self.op.output.dtype.size == 1 else RUN
        tiles = RowTiles(run)
        if self.op.is_dynamic:
            threads = min(tiles.threads, round_up(ceil_div(self.n, run), WARP))
            self.launch("dynamic", tiles, {}, finishes=True, blocks=self.m, threads=threads)
            return
        broadcasts = any(len(slot.layout) == 1 for slot in self.op.input_slots)
        if not broadcasts and self.m * self.n <= MAX_SIZE:
            self.m, self.n = 1, self.m * self.n  # one long row has no ragged or misaligned runs but its last
        self.stream(tiles, {})

    def stream(self, tiles: RowTiles, arguments: dict[str, Argument]) -> None:
        blocks = ceil_div(self.m * ceil_div(self.n, tiles.run), tiles.threads)
        self.launch("stream", tiles, arguments, finishes=True, blocks=blocks, threads=tiles.threads)

    def partial_sums(self, k_slices: int) -> dict[str, Argument]:
        """Space for sums whose epilogue runs in a later kernel. Without split-K, the GEMM finishes them itself."""
        pitch = self.problem.sum_pitch
        return {"sums": self.reserve(k_slices * self.m * pitch * 4) if k_slices else _NOTHING, "sum_pitch": pitch}

    def finish(self, sums: dict[str, Argument], k_slices: int) -> None:
        if k_slices:
            self.stream(RowTiles(RUN, 128, reads_sums=True), sums | {"k_slices": k_slices})

    def decode(self, out: BufferArgument, pitch: int, rows: int, exact: bool) -> None:
        layout = self.problem.layout
        tiles = DecodeTiles(layout, self.op.output.dtype if exact else self.op.x.dtype, exact)
        weight_tiles = layout.weight_tiles(self.k)
        count = ceil_div(self.n, ROWS) * weight_tiles
        arguments: dict[str, Argument] = {"w": BufferArgument(names.PACKED), "out": out}
        arguments |= {"n": rows, "k": self.k, "pitch": pitch, "weight_tiles": weight_tiles}
        self.launch("decode", tiles, arguments, blocks=ceil_div(count, tiles.warps), threads=tiles.threads)

    def dense_activations(self, flip: bool) -> BufferArgument:
        """x in aligned rows, and its row sums if the epilogue needs them."""
        x, pitch, size = BufferArgument(self.op.x.name), self.problem.row_bytes, self.k * self.op.x.dtype.size
        staged = self.reserve(self.m * pitch) if flip or pitch != size else _NOTHING
        if self.problem.folding.row_sums:
            self.row_sums = self.reserve(self.m * 4)
        if staged.name or self.row_sums.name:
            tiles = RowTiles(16, 128)
            arguments: dict[str, Argument] = {"x": x, "staged": staged, "row_sums": self.row_sums}
            arguments |= {"size": size, "pitch": pitch, "flip": int(flip), "is_signed": int(self.op.x.dtype != U8)}
            self.launch("stage_rows", tiles, arguments, blocks=self.m, threads=tiles.threads)
        if staged.name:
            return staged
        self.aligned_slots.append(self.op.x.name)
        return x

    def boxes_of_x(self, x: BufferArgument, row_bytes: int, tile_m: int) -> dict[str, Argument]:
        """TMA is slow to fill rows past the end with zeros, so a box has no more rows than x."""
        rows = min(tile_m, self.m)
        return {"x": TensorMap(x, self.m, row_bytes, rows), "box_rows": rows}

    def dense(self, choice: Choice) -> None:
        problem, pitch = self.problem, self.problem.row_bytes
        flip = choice.kernel == "cublaslt" and self.op.x.dtype == U8
        x, w = self.dense_activations(flip), BufferArgument(names.PACKED)
        if self.op.w.format:
            w = self.reserve(padded(self.n) * pitch)
            self.decode(w, pitch // 2, padded(self.n), exact=False)
        if choice.kernel == "cublaslt":
            self.offset = BufferArgument(names.FLIPPED_OFFSET if flip else names.OFFSET)
            self.library(choice["algorithm"], x, w)
            return

        tiles, k_tiles = problem.dense_tiles(choice), ceil_div(pitch, K_BYTES)
        split = min(choice["split"], k_tiles)
        k_slices = split if split > 1 else 0
        sums = self.partial_sums(k_slices)
        tiles_m, tiles_n = ceil_div(self.m, tiles.tile_m), ceil_div(self.n, tiles.tile_n)
        arguments = sums | {"k_tiles": k_tiles, "split": split, "tiles_n": tiles_n}
        grid: dict[str, Any] = {}
        if isinstance(tiles, WgmmaTiles):
            tiles_m = round_up(tiles_m, tiles.cluster)
            arguments |= self.boxes_of_x(x, pitch, tiles.tile_m)
            arguments["w"] = TensorMap(w, self.n, pitch, tiles.tile_n // tiles.cluster)
            grid = {"cluster": tiles.cluster, "persistent": True}
        else:
            assert isinstance(tiles, MmaTiles)
            arguments |= {"x": x, "w": w, "pitch": pitch}
        grid |= {"blocks": tiles_m * tiles_n * split, "threads": tiles.threads, "shared_bytes": tiles.shared_bytes}
        self.launch(choice.kernel, tiles, arguments | {"tiles_m": tiles_m}, finishes=True, **grid)
        self.finish(sums, k_slices)

    def library(self, algorithm: int, x: BufferArgument, w: BufferArgument) -> None:
        gemm, op = self.problem.gemm, self.op
        assert gemm
        if self.problem.library_finishes:
            x_scale, w_scale = (slot.name if slot else None for slot in (op.x.scale, op.w.scale))
            self.steps.append(Gemm(gemm, algorithm, x, w, BufferArgument(op.output.name), x_scale, w_scale))
            self.aligned_slots += [op.output.name, *([x_scale] if x_scale and gemm.vector_scales else [])]
            return
        sums = self.partial_sums(1)
        assert isinstance(sums["sums"], BufferArgument)
        self.steps.append(Gemm(gemm, algorithm, x, w, sums["sums"]))
        self.finish(sums, 1)

    def split_activations(self, tiles: FormatTiles, terms: int = 1) -> tuple[BufferArgument, int, dict[str, Argument]]:
        """x as planes of rows that are spaced like the weights, the length of those rows, and any scales."""
        x, layout, operand = self.op.x, tiles.layout, tiles.operand
        if not operand.scaled and x.dtype == operand.dtype and layout.group == layout.padded_group and self.k % 8 == 0:
            self.aligned_slots.append(x.name)
            return BufferArgument(x.name), self.k, {}
        depth = layout.weight_tiles(self.k) * DEPTH
        staged = self.reserve(operand.planes * self.m * depth * operand.dtype.size)
        arguments: dict[str, Argument] = {
            "x": staged,
            "depth": depth,
            "source": BufferArgument(x.name),
            "m": self.m,
            "k": self.k,
        }
        scales: dict[str, Argument] = {}
        if operand.scaled:
            scales["x_scales"] = self.reserve(depth // layout.sub_block * terms * round_up(self.m, tiles.tile_m) * 4)
            arguments |= scales | {"tile_m": tiles.tile_m}
        if depth:
            split = SplitTiles(
                x.dtype, operand, layout.group, layout.padded_group, layout.sub_block, x.compute_block, terms
            )
            blocks = ceil_div(self.m * depth // RUN, split.threads)
            self.launch("split_x", split, arguments, blocks=blocks, threads=split.threads)
        return staged, depth, scales

    def mma_weights(self, choice: Choice) -> None:
        tiles = self.problem.mma_weights_tiles(choice)
        x, depth, scales = self.split_activations(tiles)
        split = choice["split"]
        cluster = split if self.problem.machine.has_clusters else 1
        k_slices = split if split > cluster else 0
        sums = self.partial_sums(k_slices)
        tiles_m = ceil_div(self.m, tiles.tile_m)
        arguments: dict[str, Argument] = {"x": x, "depth": depth, **scales, **sums, "w": BufferArgument(names.PACKED)}
        arguments |= {"weight_tiles": tiles.layout.weight_tiles(self.k), "split": split, "tiles_m": tiles_m}
        blocks = tiles_m * ceil_div(self.n, tiles.tile_n) * split
        grid = {"blocks": blocks, "threads": tiles.threads, "shared_bytes": tiles.shared_bytes(cluster)}
        self.launch("mma_weights", tiles, arguments, finishes=True, cluster=cluster, **grid)
        self.finish(sums, k_slices)

    def wgmma_weights(self, choice: Choice) -> None:
        tiles = self.problem.wgmma_weights_tiles(choice)
        x, depth, scales = self.split_activations(tiles, tiles.scale_terms)
        work = stream_k(self.problem, tiles, choice["split"])
        warps = work.sharers * tiles.cluster * tiles.warps if work.splits_tiles else 0
        arguments = self.boxes_of_x(x, depth * tiles.operand.dtype.size, tiles.tile_m // tiles.cluster) | scales
        arguments |= {"w": BufferArgument(names.PACKED), "flags": self.reserve(warps * 8) if warps else _NOTHING}
        arguments["partial_sums"] = self.reserve(warps * WARP * tiles.sums * 4) if warps else _NOTHING
        arguments |= {"weight_tiles": work.weight_tiles, "tiles_m": work.tiles_m, "tiles_n": work.tiles_n}
        arguments |= {"shared_tiles": work.shared_tiles, "sharers": work.sharers}
        grid = {"blocks": work.workers * tiles.cluster, "threads": tiles.threads, "shared_bytes": tiles.shared_bytes}
        self.launch("wgmma_weights", tiles, arguments, finishes=True, cluster=tiles.cluster, **grid)
