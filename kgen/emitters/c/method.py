"""Which family of kernels runs a matmul, and the sizes of what they pass to each other."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from kgen.emitters.c.isa import Isa, RegisterTile
from kgen.emitters.c.packing.formats import CHUNK, KR, PanelLayout, panel_layout
from kgen.emitters.c.strategy import ByteProducts, Strategy, integer_strategy
from kgen.formats.form import NormalForm, Term
from kgen.formats.normal import normal_form
from kgen.ir.op import Op
from kgen.spec.dtypes import I8, U8, DType

_CACHE_LINE = 64


@dataclass(frozen=True)
class Integers:
    """Bytes by bytes, in one exact sum. Weights are packed as i8, and read by the tile as they lie."""

    isa: Isa
    x_dtype: DType
    w_dtype: DType
    super_block = KR

    @property
    def products(self) -> ByteProducts:
        return ByteProducts("dot" if self.isa.has_dot else "words")

    @property
    def x_shift(self) -> int:
        """What brings activations to the signedness that the products want."""
        wanted = I8 if self.isa.signed_dot else U8
        return int(wanted.low - self.x_dtype.low)

    @property
    def w_shift(self) -> int:
        return int(I8.low - self.w_dtype.low)

    @property
    def tiles(self) -> tuple[RegisterTile, ...]:
        return self.isa.integer_tiles

    def reads_in_place(self, k: int, row_sums: bool) -> bool:
        return self.isa.has_dot and not (self.x_shift or row_sums or k % KR)

    def padded(self, k: int) -> int:
        return k + -k % KR

    def panel_bytes(self, k: int) -> int:
        return self.isa.lanes * self.padded(k)

    def x_bytes(self, k: int) -> int:
        """Of a loaded row, whose last four bytes are its sum."""
        size = self.padded(k) * (1 if self.isa.has_dot else 2) + 4
        return size + -size % _CACHE_LINE

    def rhs_block_bytes(self, depth: int) -> int:
        """Of that many columns of one panel, as the tile reads them."""
        return self.isa.lanes * depth


@dataclass(frozen=True)
class _Decoded:
    isa: Isa
    layout: PanelLayout

    @property
    def super_block(self) -> int:
        return self.layout.super_block

    def padded(self, k: int) -> int:
        return self.layout.padded(k)

    def panel_bytes(self, k: int) -> int:
        return self.layout.panel_bytes(k)


@dataclass(frozen=True)
class Blocks(_Decoded):
    """Weights decoded to bytes by activations quantized to bytes, in sub-blocks that are scaled in floats."""

    strategy: Strategy

    @property
    def tiles(self) -> tuple[RegisterTile, ...]:
        return (self.isa.block_tile,)

    def x_bytes(self, k: int) -> int:
        return self.padded(k) // self.super_block * self.strategy.sums.x_record_bytes

    def rhs_block_bytes(self, depth: int) -> int:
        return depth // self.super_block * self.strategy.sums.rhs_block_vectors * self.isa.vector_bytes


@dataclass(frozen=True)
class Floats(_Decoded):
    """Both sides decoded to float32."""

    code_type: DType | None = None  # the FP8 type that the codes spell, if they do

    @property
    def tiles(self) -> tuple[RegisterTile, ...]:
        return (self.isa.float_tile,)

    def x_bytes(self, k: int) -> int:
        return 4 * self.padded(k)

    def rhs_block_bytes(self, depth: int) -> int:
        return depth * self.isa.vector_bytes


Method = Integers | Blocks | Floats


@lru_cache(maxsize=1024)
def method_for(op: Op, isa: Isa, is_gemv: bool = False) -> Method:
    """GEMV kernels and tiles read the same packed weights."""
    if op.format:
        form, block = normal_form(op.format), op.x.compute_block
        if block and (strategy := integer_strategy(form, block, isa, is_gemv)):
            return Blocks(isa, strategy.layout, strategy)
        return Floats(isa, panel_layout(form, isa.lanes))
    if op.w.dtype.is_integer:
        return Integers(isa, op.x.dtype, op.w.dtype)
    levels = np.arange(256, dtype=np.uint8).view(op.w.dtype.numpy).astype(np.float32)
    form = NormalForm(1, 8, tuple(levels.tolist()), "float_table", Term(1.0, ()), ())
    return Floats(isa, PanelLayout(form, isa.lanes, CHUNK), op.w.dtype)
