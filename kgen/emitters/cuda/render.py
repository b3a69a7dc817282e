"""Fills a skeleton in."""

import re
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import jinja2

from kgen.emitters.cuda.attention import attention_context
from kgen.emitters.cuda.decoder import decoder_code
from kgen.emitters.cuda.epilogue import epilogue_code
from kgen.emitters.cuda.fragments import fragment_code
from kgen.emitters.cuda.literals import c_float, ptx_type
from kgen.emitters.cuda.packing.weight_tiles import DEPTH, ROWS, WeightTileLayout
from kgen.emitters.cuda.schedule import format_tiles
from kgen.emitters.cuda.schedule import tiles as records
from kgen.emitters.cuda.schedule.attention.tiles import AttentionTiles, MergeTiles
from kgen.emitters.cuda.schedule.fused import OUTPUT_ALIGNMENT
from kgen.emitters.cuda.schedule.launches import CudaKernel
from kgen.emitters.cuda.schedule.machine import usual_machine
from kgen.emitters.cuda.schedule.strided import tiles as strided_tiles
from kgen.emitters.cuda.small_floats import small_float
from kgen.emitters.cuda.split_x import prologue_code
from kgen.emitters.cuda.strided import strided_code
from kgen.emitters.cuda.unpack import UnpackTiles
from kgen.emitters.cuda.whole_rows import whole_rows_code
from kgen.emitters.source import Source, templates
from kgen.ir import compute
from kgen.ir.op import Op
from kgen.ir.reductions import PARTIAL_SUMS
from kgen.spec.dtypes import DTYPES


@cache
def _environment() -> jinja2.Environment:
    environment = templates("kgen.emitters.cuda")
    environment.globals["dtypes"] = DTYPES
    environment.filters |= {"c_float": c_float, "ptx": ptx_type, "small_float": small_float}
    return environment


@lru_cache(maxsize=1024)
def kernel_source(kernel: CudaKernel) -> Source:
    tiles, op, name = kernel.tiles, kernel.op, _name(kernel)
    ops = [output.op for output in kernel.fused.outputs] if kernel.fused else [op] if op else []
    heading = list(dict.fromkeys(line for each in ops for line in _tensor_lines(each)))
    context: dict[str, Any] = {
        "name": name,
        "kernel": kernel,
        "t": tiles,
        "op": op,
        "iterator": None,
        "folding": kernel.folding,
        "overlaps": usual_machine(kernel.arch).has_clusters,
        "has_fp8": usual_machine(kernel.arch).has_fp8,
        "is_routed": bool(kernel.fused and kernel.fused.is_routed),
        "depth": DEPTH,
        "k_bytes": records.K_BYTES,
        "swizzle_alignment": records.SWIZZLE_ALIGNMENT,
    }
    if op and isinstance(tiles, strided_tiles.StridedTiles):
        context |= {"e": strided_code(op), "iterator": tiles.iterator}
        context |= {"partial_sums": PARTIAL_SUMS}
        if isinstance(tiles, strided_tiles.WholeRowTiles):
            context["r"] = code = whole_rows_code(op)
            context["e"] = replace(context["e"], primitives=context["e"].primitives | code.primitives)
    elif op:
        run = tiles.run if isinstance(tiles, records.RowTiles) else records.RUN
        codes = [epilogue_code(each, kernel.folding, run, kernel.fused, number) for number, each in enumerate(ops)]
        context |= {"e": codes[0], "outputs": list(zip(ops, codes, strict=True)), "output_alignment": OUTPUT_ALIGNMENT}
    if isinstance(tiles, format_tiles.MmaWeightsTiles) and tiles.block_scales:
        context["d"] = decoder_code(tiles.layout, exact=False, block_scales=tiles.block_scales)
    elif isinstance(tiles, format_tiles.FormatTiles):
        context["f"] = fragments = fragment_code(tiles)
        context["d"] = decoder_code(tiles.layout, exact=False, level_unit=fragments.unit)
    elif isinstance(tiles, format_tiles.DecodeTiles):
        context["d"] = decoder_code(tiles.layout, tiles.exact)
    elif isinstance(tiles, format_tiles.SplitTiles):
        context |= {"p": prologue_code(tiles), "code_types": compute.CODE_TYPES, "whole_row": compute.ROW}
        context |= {"least_power": compute.LEAST_POWER, "least_row_scale": compute.LEAST_ROW_SCALE}
    elif isinstance(tiles, UnpackTiles):
        context["decoder"] = tiles.decoder
    elif isinstance(tiles, AttentionTiles):
        context |= attention_context(tiles)
    if isinstance(tiles, format_tiles.FormatTiles | format_tiles.DecodeTiles):
        heading += _layout_lines(tiles.layout)
    text = _environment().get_template(f"{kernel.skeleton}.cu.j2").render(context, heading=heading)
    return Source(name, "cuda", kernel.arch, re.sub(r"\n{3,}", "\n\n", text).rstrip() + "\n")


def _name(kernel: CudaKernel) -> str:
    tiles, op = kernel.tiles, kernel.op
    words: list[object] = [op.name, op.x.dtype, kernel.skeleton.removeprefix("strided/")] if op else [kernel.skeleton]
    match tiles:
        case AttentionTiles() | MergeTiles():
            words = tiles.words
        case strided_tiles.IgemmTiles():
            words += [f"{tiles.tile_m}x{tiles.tile_n}"]
        case strided_tiles.ReduceTiles():
            words += [tiles.scope]
        case strided_tiles.WholeRowTiles():
            words += [f"{tiles.threads}threads"]
        case records.DenseTiles():
            words += [f"{tiles.tile_m}x{tiles.tile_n}", f"{tiles.stages}stages"]
        case format_tiles.MmaWeightsTiles():
            words += [
                f"{tiles.tile_m}x{tiles.tile_n}",
                f"{tiles.warps_n}x{tiles.warps_k}warps",
                *["e2m1"] * bool(tiles.block_scales),
            ]
        case format_tiles.WgmmaWeightsTiles():
            words += [f"{tiles.tile_m}x{tiles.tile_n}", f"{tiles.warps}warps"]
        case format_tiles.DecodeTiles():
            words += [f"{tiles.layout.form.bits}bit", "to", tiles.dtype, *["picked"] * tiles.picks]
        case format_tiles.PickedRowTiles():
            words += [tiles.dtype]
        case UnpackTiles():
            words += [tiles.format.name, "to", tiles.dtype]
        case format_tiles.SplitTiles():
            words += [
                tiles.x_type,
                *(tiles.compute.words or ["a8"] * bool(tiles.block)),
                *["experts"] * tiles.is_routed,
            ]
    return "_".join(map(str, [*words, kernel.arch]))


def _tensor_lines(op: Op) -> list[str]:
    return [
        f"{tensor.name}: {'packed ' if tensor.format else tensor.dtype}[{', '.join(tensor.layout)}]"
        + "".join(f", {slot.name}[{', '.join(slot.layout)}]" for slot in tensor.grid_slots)
        for tensor in (*op.inputs, op.output)
    ]


def _layout_lines(layout: WeightTileLayout) -> list[str]:
    planes = " + ".join(str(plane.width) for plane in layout.planes)
    factors = ", ".join(f"{count} x {factor.name} ({factor.bits} bits)" for factor, count in layout.counts)
    return [
        f"A weight tile is {ROWS}x{DEPTH} weights in {layout.size} bytes: codes of {planes} bits, in fragment order.",
        *([f"Then, for each of its rows: {factors}."] if factors else []),
    ]
