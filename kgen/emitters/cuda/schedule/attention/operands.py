"""How tensor cores get q, K, the softmax's weights P, and V.

Each is a sum of planes of one 16-bit type, with as many planes as the output's accuracy needs. Under `compute: i8`, q
and K are bytes instead, if K's levels are.
"""

import math
from dataclasses import dataclass

from kgen.emitters.cuda.schedule.tiles import RUN
from kgen.formats.normal import reduction
from kgen.ir.attention import caches
from kgen.ir.op import Op, Tensor
from kgen.spec.dtypes import BF16, F16, F32, I8, DType
from kgen.spec.format import Format

SUB_BLOCK = 32  # the columns of one integer `mma`
VECTOR = 16  # bytes

_BITS = {BF16: 8, F16: 11, F32: 22}  # that a plane holds, or that a value is kept to
_A8_BITS = 16


@dataclass(frozen=True)
class Product:
    """That of q with K, or of P with V."""

    cache: DType | Format
    dtype: DType  # that tensor cores multiply
    left_planes: int
    cache_planes: int

    @property
    def format(self) -> Format | None:
        return self.cache if isinstance(self.cache, Format) else None

    @property
    def is_direct(self) -> bool:
        """Whether tensor cores take the cache as it is stored."""
        return self.cache == self.dtype

    @property
    def pairs(self) -> list[tuple[int, int]]:
        """The planes that are multiplied, smallest products first. Those left out are below the last plane."""
        most = max(self.left_planes, self.cache_planes)
        pairs = ((left, right) for left in range(self.left_planes) for right in range(self.cache_planes))
        return sorted((pair for pair in pairs if sum(pair) < most), key=sum, reverse=True)

    @property
    def span(self) -> int:
        """The columns after which blocks and pieces start together again."""
        weights = self.format.weights if self.format else 1
        return SUB_BLOCK if SUB_BLOCK % weights == 0 else weights

    @property
    def piece(self) -> int:
        """The columns of a format that a thread decodes at once: whole runs, or else a whole block."""
        return self.span if self.span % RUN else math.gcd(self.span, SUB_BLOCK)

    def pitches(self, width: int) -> list[int]:
        """Of the rows of a format's arrays in shared memory. Odd multiples of a copy's unit spread over the banks."""
        sizes = (part.row_bytes(width // self.format.weights) for part in self.format.parts) if self.format else ()
        return [(-(-size // (unit := max(math.gcd(size, VECTOR), 4))) | 1) * unit for size in sizes]


def _kept_bits(op: Op) -> int:
    bits = _BITS[op.output.dtype]
    return min(bits, _A8_BITS) if op.x.compute_block else bits


def _product(left: DType, cache: Tensor, bits: int) -> Product:
    """Only an f16 cache is multiplied in f16, since any other could leave its range."""
    stored = F32 if cache.format else cache.dtype
    dtype = F16 if stored == F16 else BF16
    planes = (math.ceil(min(_BITS[source], bits) / _BITS[dtype]) for source in (left, stored))
    return Product(cache.format or stored, dtype, *planes)


def _has_byte_levels(fmt: Format) -> bool:
    plan = reduction(fmt)
    form, fits = plan.form, I8.low <= min(plan.form.levels) and max(plan.form.levels) <= I8.high
    return fits and form.kind != "float_table" and plan.invalid_code is None and form.group % SUB_BLOCK == 0


def products(op: Op) -> tuple[Product, Product]:
    (k, v), bits, block = caches(op), _kept_bits(op), op.x.compute_block
    scores = _product(F32 if block else op.x.dtype, k, bits)
    if block and block % SUB_BLOCK == 0 and k.format and scores.piece == SUB_BLOCK and _has_byte_levels(k.format):
        scores = Product(k.format, I8, 1, 1)
    return scores, _product(F32, v, bits)


def attention_tolerance(op: Op) -> float:
    """The share by which a product may be off: both sides are rounded, and tensor cores truncate as they add."""
    return max(4 * 2.0 ** -_kept_bits(op), 2.0**-17) if op.output.dtype == F32 else 2 * 2.0 ** -_kept_bits(op)
