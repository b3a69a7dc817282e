"""Which family of kernels runs a matmul, and the sizes of what they pass to each other."""

from dataclasses import dataclass
from functools import lru_cache

from kgen.emitters.c.isa import Isa, RegisterTile
from kgen.emitters.c.packing.formats import CHUNK, PanelLayout, panel_layout
from kgen.emitters.c.strategy import Strategy, integer_strategy
from kgen.formats.form import NormalForm, Term
from kgen.formats.normal import normal_form
from kgen.ir.op import Op
from kgen.spec.dtypes import I8, U8, DType

PAIRS_TILE = RegisterTile(8, 4)  # its rows are multiplied one by one
PAIRS_KC = 192  # columns of K, whose four forms of the weights fit the first-level cache


@dataclass(frozen=True)
class Integers:
    """Bytes by bytes, in one exact sum. Weights are packed as i8, and read by the tile as they lie."""

    isa: Isa
    x_dtype: DType
    w_dtype: DType

    @property
    def super_block(self) -> int:
        return self.isa.byte_step.kr

    @property
    def x_element(self) -> DType:
        """The signedness that the products want."""
        return I8 if self.isa.signed_dot and (self.x_dtype.low or not self.isa.has_mixed_dot) else U8

    @property
    def x_shift(self) -> int:
        return int(self.x_element.low - self.x_dtype.low)

    @property
    def w_shift(self) -> int:
        return int(I8.low - self.w_dtype.low)

    @property
    def tiles(self) -> tuple[RegisterTile, ...]:
        return self.isa.integer_tiles

    @property
    def lhs_bytes(self) -> int:
        """Of a super-block in a packed row of x."""
        return self.super_block

    @property
    def rhs_bytes(self) -> int:
        """Of a super-block of one panel, as the microkernel reads it."""
        return self.super_block * self.isa.lanes

    @property
    def lhs_unit(self) -> int:
        """The bytes of each row of a tile that lie side by side with those of the next row; 0 if whole rows do."""
        return 0

    @property
    def panel_terms(self) -> list[tuple[int, int]]:
        return [(1, self.isa.lanes)]


@dataclass(frozen=True)
class Pairs(Integers):
    """The same where products are added in pairs that may saturate. The kernels go by the ranges of x and the weights.

    templates/pairs has the layouts of a row and of a panel.
    """

    @property
    def tiles(self) -> tuple[RegisterTile, ...]:
        return (PAIRS_TILE,)

    @property
    def super_block(self) -> int:
        return 2 * self.isa.kr

    @property
    def lhs_bytes(self) -> int:
        return 4 * self.super_block

    @property
    def rhs_bytes(self) -> int:
        return 4 * self.super_block * self.isa.lanes

    @property
    def panel_terms(self) -> list[tuple[int, int]]:
        vector = self.isa.vector_bytes
        return [(0, 2 * vector), (self.super_block * vector, vector), (1, self.isa.lanes)]


@dataclass(frozen=True)
class _Decoded:
    isa: Isa
    layout: PanelLayout

    @property
    def super_block(self) -> int:
        return self.layout.super_block

    @property
    def panel_terms(self) -> list[tuple[int, int]]:
        return self.layout.panel_terms


@dataclass(frozen=True)
class Blocks(_Decoded):
    """Weights decoded to bytes by activations quantized to bytes, in sub-blocks that are scaled in floats."""

    strategy: Strategy

    @property
    def tiles(self) -> tuple[RegisterTile, ...]:
        return (self.isa.block_tile,)

    @property
    def lhs_bytes(self) -> int:
        return self.strategy.sums.x_super_block_bytes

    @property
    def lhs_unit(self) -> int:
        return self.lhs_bytes

    @property
    def rhs_bytes(self) -> int:
        return self.strategy.sums.rhs_block_vectors * self.isa.vector_bytes


@dataclass(frozen=True)
class Floats(_Decoded):
    """Both sides decoded to float32."""

    code_type: DType | None = None  # what the weights are, if they are in no format

    @property
    def tiles(self) -> tuple[RegisterTile, ...]:
        return (self.isa.float_tile,)

    @property
    def lhs_bytes(self) -> int:
        return 4 * self.super_block

    @property
    def lhs_unit(self) -> int:
        return 4 * CHUNK

    @property
    def rhs_bytes(self) -> int:
        return self.super_block * self.isa.vector_bytes


Method = Integers | Blocks | Floats


@lru_cache(maxsize=1024)
def method_for(op: Op, isa: Isa, is_gemv: bool = False) -> Method:
    """GEMV kernels and tiles read the same packed weights."""
    if op.format:
        form, block = normal_form(op.format), op.x.compute_block
        if block and op.x.compute.fits_bytes and (strategy := integer_strategy(form, block, isa, is_gemv)):
            return Blocks(isa, strategy.layout, strategy)
        return Floats(isa, panel_layout(form, isa))
    if op.w.dtype.is_integer and op.x.dtype.is_integer:
        return (Integers if isa.has_dot else Pairs)(isa, op.x.dtype, op.w.dtype)
    form = NormalForm(1, 8 * op.w.dtype.size, (), "float_table", Term(1.0, ()), ())  # the type stands for the levels
    return Floats(isa, PanelLayout(form, isa.lanes, isa.kr, CHUNK), op.w.dtype)
