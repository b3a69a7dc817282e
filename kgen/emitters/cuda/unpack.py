"""The launch that decodes blocks as their format stores them: those of a call, or the rows that a gather took."""

from dataclasses import dataclass
from typing import NamedTuple

from kgen.emitters.block_decoder import BlockDecoder
from kgen.emitters.cuda.schedule.launches import (
    Argument,
    BufferArgument,
    CudaKernel,
    FieldKind,
    Launch,
    LaunchSequence,
    ceil_div,
)
from kgen.ir.op import Op
from kgen.spec.dtypes import DType
from kgen.spec.format import Format

_FROM_BITS = {"f32": "__uint_as_float({})", "bf16": "__uint_as_float((u32){} << 16)"}


@dataclass(frozen=True)
class UnpackTiles:
    format: Format
    dtype: DType

    threads = 64

    @property
    def decoder(self) -> BlockDecoder:
        return BlockDecoder(
            self.format, lambda kind, bits: _FROM_BITS.get(kind, f"scale_from_{kind}({{}})").format(bits)
        )


class UnpackCall(NamedTuple):
    op: Op
    rows: int
    k: int
    arch: str


def unpack_steps(call: UnpackCall) -> LaunchSequence:
    op, rows, k, arch = call
    assert op.format is not None
    tiles, blocks = UnpackTiles(op.format, op.output.dtype), k // op.format.weights
    arguments: dict[str, Argument] = {f"part{at}": BufferArgument(part.name) for at, part in enumerate(op.w.parts)}
    arguments |= {"out": BufferArgument(op.output.name), "rows": rows, "blocks": blocks}
    kinds: dict[type, FieldKind] = {BufferArgument: "pointer", int: "long"}
    fields = tuple((name, kinds[type(value)]) for name, value in arguments.items())
    kernel = CudaKernel("unpack", arch, tiles, fields)
    return LaunchSequence((Launch(kernel, arguments, ceil_div(rows * blocks, tiles.threads), tiles.threads),), 0, ())
