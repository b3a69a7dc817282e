"""Turns a choice for dense matrices into launches."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from kgen.emitters.cuda.packing.dense import padded
from kgen.emitters.cuda.packing.weight_tiles import ROWS
from kgen.emitters.cuda.schedule import launches as names
from kgen.emitters.cuda.schedule.activations import Arguments, Staging
from kgen.emitters.cuda.schedule.format_tiles import DecodeTiles
from kgen.emitters.cuda.schedule.fused import FusedOutput
from kgen.emitters.cuda.schedule.launches import (
    NOTHING,
    Argument,
    BufferArgument,
    Gemm,
    LaunchSequence,
    LaunchWriter,
    Scalar,
    TensorMap,
    ceil_div,
    launch_of,
    round_up,
)
from kgen.emitters.cuda.schedule.problem import DenseCall
from kgen.emitters.cuda.schedule.stream_k import can_share, stream_k
from kgen.emitters.cuda.schedule.tiles import RUN, WARP, RowTiles, WgmmaTiles
from kgen.emitters.offsets import Folding
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.problem import Choice
from kgen.ir.shapes import MAX_SIZE
from kgen.spec.dtypes import U8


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
    writer = DenseWriter()
    writer.write(problem, choice)
    return writer.sequence()


class DenseWriter(LaunchWriter):
    """It may write several problems that read one x."""

    def __init__(self) -> None:
        super().__init__()
        self.activations = Staging(self)
        self.buffers: dict[str, BufferArgument] = {}  # for the slots that lie in the workspace

    def start(self, problem: DenseCall, tile_m: int = 1) -> None:
        self.problem, self.op = problem, problem.op
        self.m, (_, self.n, self.k) = problem.sorted_rows(tile_m), problem.shape
        self.routes = self.activations.routes(problem, tile_m)
        self.row_sums, self.offset = NOTHING, self.packed(names.OFFSET)

    def write(self, problem: DenseCall, choice: Choice) -> None:
        self.start(problem, dict(choice.settings).get("tile_m", 1))
        match choice.kernel:
            case "stream" | "dynamic":
                self.elementwise()
            case "decode":
                self.decode(BufferArgument(self.op.output.name), self.k, self.n, exact=True)
            case "mma_weights" | "scaled_mma":
                self.mma_weights(choice)
            case "wgmma_weights":
                self.wgmma_weights(choice)
            case _:
                self.dense(choice)

    def sequence(self) -> LaunchSequence:
        steps = super().sequence()
        return replace(steps, steps=(*self.activations.launches(), *steps.steps))

    def packed(self, name: str = names.PACKED) -> BufferArgument:
        return BufferArgument(f"{name}{self.problem.fused.number}" if self.problem.fused else name)

    def launch(self, skeleton: str, tiles: Hashable, arguments: Arguments, **grid: Any) -> None:
        """Of a kernel that runs the epilogue."""
        op, problem = self.op, self.problem
        if op.format and not skeleton.endswith("_weights"):
            op = replace(op, name="decoded")  # so that all formats share this kernel
        kernel = (op, problem.folding, problem.fused and problem.fused.epilogue)
        arguments = self.epilogue_arguments() | arguments
        self.steps.append(launch_of(skeleton, problem.machine.arch, tiles, arguments, *kernel, **grid))

    def epilogue_arguments(self) -> Arguments:
        folding, fused, routing = self.problem.folding, self.problem.fused, self.problem.routing
        outputs = fused.epilogue.outputs if fused else (FusedOutput(self.op),)
        arguments: Arguments = {"m": self.m, "n": self.n, **self.routes}
        for op, partner in outputs:
            for slot in (slot for slot in (*epilogue_slots(op, folding), *op.output_slots) if slot.name != partner):
                arguments[f"{slot.name}_data"] = self.buffers.get(slot.name, BufferArgument(slot.name))
                if not slot.layout:
                    arguments[f"{slot.name}_value"] = Scalar(slot.name)
        for number, width in enumerate(fused.widths if fused else ()):
            arguments[f"width{number}"] = width
        if routing:
            arguments["slots"] = routing.slots
        if self.op.is_gemm and self.op.x.dtype.is_integer:
            arguments["offsets"] = self.offset
            if folding.x_zero_point:
                arguments["column_sums"] = self.packed(names.COLUMN_SUMS)
            if folding.row_sums:
                arguments |= {"row_sums": self.row_sums, "weight_zeros": self.packed(names.W_ZERO_POINT)}
        return arguments

    def elementwise(self) -> None:
        run = 16 if self.op.output.dtype.size == 1 else RUN
        tiles = RowTiles(run)
        if self.op.is_dynamic:
            threads = min(tiles.threads, round_up(ceil_div(self.n, run), WARP))
            self.launch("dynamic", tiles, {}, blocks=self.m, threads=threads)
            return
        broadcasts = any(len(slot.layout) == 1 for slot in self.op.input_slots)
        if not broadcasts and self.m * self.n <= MAX_SIZE:
            self.m, self.n = 1, self.m * self.n  # one long row has no ragged or misaligned runs but its last
        self.stream(tiles, {})

    def stream(self, tiles: RowTiles, arguments: Arguments) -> None:
        blocks = ceil_div(self.m * ceil_div(self.n, tiles.run), tiles.threads)
        self.launch("stream", tiles, arguments, blocks=blocks, threads=tiles.threads)

    def partial_sums(self, k_slices: int) -> Arguments:
        """Space for sums whose epilogue runs in a later kernel. Without split-K, the GEMM finishes them itself."""
        pitch = self.problem.sum_pitch
        return {"sums": self.reserve(k_slices * self.m * pitch * 4) if k_slices else NOTHING, "sum_pitch": pitch}

    def finish(self, sums: Arguments, k_slices: int) -> None:
        if k_slices:
            self.add_up(sums, k_slices, self.m, 1)

    def sum_slots(self, problem: DenseCall, terms: str, slots: int) -> None:
        """Adds up each token's rows of the f32 slot `terms`."""
        self.start(problem)
        self.add_up({"sums": self.buffers.get(terms, NOTHING), "sum_pitch": self.n}, slots, 1, slots)

    def add_up(self, sums: Arguments, terms: int, term_step: int, row_step: int) -> None:
        """The steps are in rows of the sums."""
        steps: Arguments = {"terms": terms, "term_step": term_step, "row_step": row_step}
        self.stream(RowTiles(RUN, 128, reads_sums=True), sums | steps)

    def decode(self, out: BufferArgument, pitch: int, rows: int, exact: bool) -> None:
        layout = self.problem.layout
        tiles = DecodeTiles(layout, self.op.output.dtype if exact else self.op.x.dtype, exact)
        weight_tiles = layout.weight_tiles(self.k)
        count = ceil_div(self.n, ROWS) * weight_tiles
        arguments: Arguments = {"w": self.packed(), "out": out}
        arguments |= {"n": rows, "k": self.k, "pitch": pitch, "weight_tiles": weight_tiles}
        grid = {"blocks": ceil_div(count, tiles.warps), "threads": tiles.threads}
        self.steps.append(launch_of("decode", self.problem.machine.arch, tiles, arguments, **grid))

    def boxes_of_x(self, x: Argument, row_bytes: int, tile_m: int, planes: int = 1) -> Arguments:
        """TMA is slow to fill rows past the end with zeros, so a box has no more rows than x."""
        assert isinstance(x, BufferArgument)
        rows = min(tile_m, self.m)
        return {"x": TensorMap(x, planes * self.m, row_bytes, rows), "box_rows": rows}

    def dense(self, choice: Choice) -> None:
        problem, pitch, is_library = self.problem, self.problem.row_bytes, choice.kernel == "cublaslt"
        flip, w = is_library and self.op.x.dtype == U8, self.packed()
        x, self.row_sums = self.activations.as_rows(problem, 1 if is_library else choice["tile_m"], flip)
        if problem.has_weight_tiles:
            w = self.reserve(padded(self.n) * pitch)
            self.decode(w, pitch // 2, padded(self.n), exact=False)
        if is_library:
            self.offset = self.packed(names.FLIPPED_OFFSET if flip else names.OFFSET)
            self.library(choice["algorithm"], x, w)
            return

        tiles = problem.dense_tiles(choice)
        k_tiles, w_rows = problem.k_tiles(tiles), self.n * (problem.routing.experts if problem.routing else 1)
        split = min(choice["split"], k_tiles)
        k_slices = split if split > 1 else 0
        sums = self.partial_sums(k_slices)
        tiles_m, tiles_n = ceil_div(self.m, tiles.tile_m), ceil_div(self.n, tiles.tile_n)
        arguments = sums | {"k_tiles": k_tiles, "split": split, "tiles_n": tiles_n}
        if len(tiles.products) > 1:
            arguments["w_rows"] = w_rows
        if tiles.scale_block and self.op.x.scale:
            arguments |= {"x_scales": BufferArgument(self.op.x.scale.name), "w_scales": self.packed(names.W_SCALES)}
            arguments["k_blocks"] = ceil_div(self.k, tiles.scale_block[1])
        grid: dict[str, Any] = {}
        if isinstance(tiles, WgmmaTiles):
            tiles_m = round_up(tiles_m, tiles.cluster)
            arguments |= self.boxes_of_x(x, pitch, tiles.tile_m, tiles.planes[0])
            arguments["w"] = TensorMap(w, w_rows * tiles.planes[1], pitch, tiles.tile_n // tiles.cluster)
            grid = {"cluster": tiles.cluster, "persistent": True}
        else:
            arguments |= {"x": x, "w": w, "pitch": pitch}
        grid |= {"blocks": tiles_m * tiles_n * split, "threads": tiles.threads, "shared_bytes": tiles.shared_bytes}
        self.launch(choice.kernel, tiles, arguments | {"tiles_m": tiles_m}, **grid)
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

    def mma_weights(self, choice: Choice) -> None:
        tiles = self.problem.mma_weights_tiles(choice)
        x, depth = self.activations.as_planes(self.problem, tiles)
        split = choice["split"]
        cluster = split if self.problem.machine.has_clusters else 1
        k_slices = split if split > cluster else 0
        sums = self.partial_sums(k_slices)
        tiles_m = ceil_div(self.m, tiles.tile_m)
        arguments: Arguments = {**x, "depth": depth, **sums, "w": self.packed()}
        arguments |= {"weight_tiles": tiles.layout.weight_tiles(self.k), "split": split, "tiles_m": tiles_m}
        blocks = tiles_m * ceil_div(self.n, tiles.tile_n) * split
        grid = {"blocks": blocks, "threads": tiles.threads, "shared_bytes": tiles.shared_bytes(cluster)}
        self.launch("mma_weights", tiles, arguments, cluster=cluster, **grid)
        self.finish(sums, k_slices)

    def wgmma_weights(self, choice: Choice) -> None:
        tiles = self.problem.wgmma_weights_tiles(choice)
        x, depth = self.activations.as_planes(self.problem, tiles, tiles.scale_terms)
        work = stream_k(self.problem, tiles, choice["split"])
        arguments = x | self.boxes_of_x(x["x"], tiles.operand.row_bytes(depth), tiles.tile_m // tiles.cluster)
        arguments |= {"w": self.packed(), "weight_tiles": work.weight_tiles, "tiles_n": work.tiles_n}
        if self.routes:
            most = self.problem.machine.multiprocessors // tiles.cluster
            split = min(choice["split"], work.weight_tiles) if can_share(most, work.weight_tiles) else 1
            workers = min(most, self.m // tiles.tile_m * work.tiles_n * split)
            arguments["split"], sharers = split, workers if split > 1 else 0
        else:
            arguments |= {"tiles_m": work.tiles_m, "shared_tiles": work.shared_tiles, "sharers": work.sharers}
            workers, sharers = work.workers, work.sharers if work.splits_tiles else 0
        warps = sharers * tiles.cluster * tiles.warps
        arguments["flags"] = self.reserve(warps * 8) if warps else NOTHING
        arguments["partial_sums"] = self.reserve(warps * WARP * tiles.sums * 4) if warps else NOTHING
        grid = {"blocks": workers * tiles.cluster, "threads": tiles.threads, "shared_bytes": tiles.shared_bytes}
        self.launch("wgmma_weights", tiles, arguments, cluster=tiles.cluster, **grid)
