"""How weights lie on a Gaudi card: in panels of output channels, each a run of whole 256-byte vectors.

    panel = fixed vectors | code vectors, a step of K at a time | factor stream

A vector is seen as 64 words. A *chunk* holds 32 codes for each word, as planes of 8, 4, 2 and 1 bits in `bits`
vectors. One shift and mask a plane brings four codes of each word into its four bytes, and the card's interleaved
widening then makes four float vectors of them.

| order    | channels | the words of a chunk | its 32 codes   | for                              |
| channels | 64       | channels            | a run of K     | matmuls                          |
| depth    | 64       | a run of K          | channels       | dequantizing to [N, K]           |
| integer  | 256      | no chunks: one vector for each k      | integer matmuls                  |

Word i of the factor stream belongs to channel i, and holds its factors end to end with no padding: first those of the
whole row, then block by block. The fixed vectors are lookup tables, or an integer matmul's per-channel terms.
"""

import struct
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from kgen.emitters.offsets import fold_offsets
from kgen.errors import TargetError
from kgen.formats.form import Factor, NormalForm, Term, Unpacked
from kgen.formats.normal import normal_form, unpack
from kgen.ir.op import Op
from kgen.spec.dtypes import U8, DType
from kgen.spec.format_columns import GROUPS, is_act_order

VECTOR_BYTES = 256
WORDS = 64  # in a vector
CHUNK = 32  # codes for each word
TABLE_BYTES = 64  # a shuffle reaches no further, so a table's vector holds the same 64 bytes four times
LEVELS = ""  # the key of the levels' table, which is no factor's name

VERSION = 1
_HEADER = struct.Struct("<8sIIQQ")  # the magic, VERSION, Packing.identity, N and K
_MAGIC = b"kgen-tpc"
_WEIGHTS_AT_ONCE = 1 << 22


@dataclass(frozen=True)
class TpcPlane:
    bits: int
    shift: int  # of these bits in the code
    first: int  # of its `bits` vectors in a chunk


@dataclass(frozen=True)
class TpcPacking:
    order: Literal["channels", "depth", "integer"]
    form: NormalForm
    code_type: DType | None = None  # the FP8 type of codes that are numbers themselves

    @property
    def channels(self) -> int:
        return VECTOR_BYTES if self.order == "integer" else WORDS

    @property
    def step(self) -> int:
        """How much of K the codes are padded to."""
        return {"channels": CHUNK, "depth": WORDS, "integer": 1}[self.order]

    @property
    def step_vectors(self) -> int:
        return self.channels * self.step * self.form.bits // (8 * VECTOR_BYTES)

    @cached_property
    def planes(self) -> tuple[TpcPlane, ...]:
        widths = [bits for bits in (8, 4, 2, 1) if self.form.bits & bits]
        return tuple(TpcPlane(bits, sum(widths[:i]), sum(widths[:i])) for i, bits in enumerate(widths))

    @cached_property
    def tables(self) -> dict[str, np.ndarray]:
        """The vectors of each lookup table."""
        entries = {factor.name: np.array(factor.table, "<f4") for factor in self.form.factors if factor.table}
        if self.form.kind != "affine" and not self.code_type:
            entries[LEVELS] = np.array(self.form.levels, "i1" if self.form.kind == "int8_table" else "<f4")
        rows = {name: _padded(table.view(np.uint8), TABLE_BYTES) for name, table in entries.items()}
        return {name: np.tile(row.reshape(-1, TABLE_BYTES), VECTOR_BYTES // TABLE_BYTES) for name, row in rows.items()}

    def table_vectors(self, name: str) -> range:
        names = list(self.tables)
        first = sum(len(self.tables[earlier]) for earlier in names[: names.index(name)])
        return range(first, first + len(self.tables[name]))

    @property
    def fixed_vectors(self) -> int:
        return 8 if self.order == "integer" else sum(map(len, self.tables.values()))

    def stream_factors(self, in_blocks: bool) -> list[Factor]:
        """The widest come first, so that few straddle two words."""
        return sorted((f for f in self.form.factors if bool(f.span) == in_blocks), key=lambda factor: -factor.bits)

    def _bits_of(self, factors: list[Factor]) -> int:
        return sum(factor.bits * (self.form.weights // factor.span if factor.span else 1) for factor in factors)

    @property
    def row_bits(self) -> int:
        return self._bits_of(self.stream_factors(False))

    @property
    def block_bits(self) -> int:
        return self._bits_of(self.stream_factors(True))

    def first_bit(self, factor: Factor) -> int:
        """Where the factor's first entry lies in the stream."""
        peers = self.stream_factors(bool(factor.span))
        return (self.row_bits if factor.span else 0) + self._bits_of(peers[: peers.index(factor)])

    @cached_property
    def identity(self) -> int:
        """Tells weights packed for another format or order from these."""
        form = self.form
        terms = [
            (float(term.constant), [(f.span, f.bits, _kind(f), f.low, self.first_bit(f)) for f in term.factors])
            for term in (form.scale, *form.offsets)
        ]
        lowest = [float(level) for level in form.levels[:1]]
        return zlib.crc32(
            repr((self.order, str(self.code_type), form.weights, form.bits, form.kind, lowest, terms)).encode()
        )


def _kind(factor: Factor) -> str | None:
    return f"1 / {factor.float_type}" if factor.divides else factor.float_type


def packing_of(op: Op) -> TpcPacking:
    if op.format:
        return TpcPacking("depth" if op.is_decode else "channels", normal_form(op.format))
    if op.w.dtype.is_integer:
        return TpcPacking("integer", NormalForm(1, 8, (), "affine", Term(1.0, ()), ()))
    return TpcPacking("channels", NormalForm(1, 8, (), "float_table", Term(1.0, ()), ()), op.w.dtype)


def signed_shift(dtype: DType) -> int:
    """What is added to a code so that both operands of the card's byte product are signed."""
    return -128 if dtype == U8 else 0


def pack(op: Op, arrays: Mapping[str, np.ndarray], blocks: Mapping[str, np.ndarray]) -> bytes:
    """A header and the panels. Neither N nor K may be 0."""
    packing = packing_of(op)
    n, k = op.format.shape(dict(blocks)) if op.format else arrays[op.w.name].shape
    if op.format and GROUPS in blocks:
        what = (
            f"act-order ({op.format.group_index})" if is_act_order(op.format, blocks[GROUPS]) else "a short last block"
        )
        raise TargetError(f"{op.name} cannot run on Gaudi2 with these weights: kgen has no Gaudi kernel for {what}")
    sections = [_HEADER.pack(_MAGIC, VERSION, packing.identity, n, k)]
    if packing.order == "integer":
        return sections[0] + _integer_panels(op, arrays).tobytes()
    for rows in _panel_runs(n, k):
        if op.format:
            weights = unpack(op.format, dict(blocks), rows)
        else:
            weights = Unpacked(arrays[op.w.name][rows].view(np.uint8), {})
        sections.append(_panels(packing, weights).tobytes())
    return b"".join(sections)


def _panel_runs(n: int, k: int) -> Iterator[slice]:
    rows = WORDS * max(1, _WEIGHTS_AT_ONCE // (WORDS * k))
    return (slice(start, start + rows) for start in range(0, n, rows))


def _padded(array: np.ndarray, *multiples: int) -> np.ndarray:
    return np.pad(array, [(0, -size % multiple) for size, multiple in zip(array.shape, multiples, strict=True)])


def _panels(packing: TpcPacking, weights: Unpacked) -> np.ndarray:
    """uint8 [panels, vectors, 256]."""
    codes = _padded(weights.codes, WORDS, packing.step)
    count = len(codes) // WORDS
    if packing.order == "channels":
        chunks = codes.reshape(count, WORDS, -1, CHUNK).transpose(0, 2, 1, 3)
    else:
        chunks = codes.reshape(count, WORDS // CHUNK, CHUNK, -1, WORDS).transpose(0, 3, 1, 4, 2)
    chunks = chunks.reshape(count, -1, WORDS, CHUNK)
    planes = np.concatenate([_plane(chunks, plane) for plane in packing.planes], axis=2)
    parts = [np.broadcast_to(table, (count, *table.shape)) for table in packing.tables.values()]
    parts.append(planes.reshape(count, -1, VECTOR_BYTES))
    if packing.form.factors:
        words = _padded(_stream(packing, weights), WORDS, 4).reshape(count, WORDS, -1, 4)
        parts.append(words.transpose(0, 2, 1, 3).reshape(count, -1, VECTOR_BYTES))
    return np.concatenate(parts, axis=1)


def _plane(chunks: np.ndarray, plane: TpcPlane) -> np.ndarray:
    """[panels, chunks, vectors, words, bytes]. K group q of a word's codes is field q % (8 / bits) of its vector."""
    fields = (chunks >> plane.shift & (1 << plane.bits) - 1).reshape(*chunks.shape[:3], plane.bits, -1, 4)
    merged = fields[..., 0, :].copy()
    for field in range(1, 8 // plane.bits):
        merged |= fields[..., field, :] << field * plane.bits
    return merged.transpose(0, 1, 3, 2, 4)


def _stream(packing: TpcPacking, weights: Unpacked) -> np.ndarray:
    """uint8 [rows, bytes]."""
    rows, k = weights.codes.shape
    runs = []
    for in_blocks, count in ((False, 1), (True, k // packing.form.weights)):
        bits = []
        for factor in packing.stream_factors(in_blocks):
            stored = np.ascontiguousarray(weights.factors[factor.name], "<u4")[..., None].view(np.uint8)
            bits.append(np.unpackbits(stored, axis=-1, count=factor.bits, bitorder="little").reshape(rows, count, -1))
        if bits:
            runs.append(np.concatenate(bits, axis=2).reshape(rows, -1))
    return np.packbits(np.concatenate(runs, axis=1), axis=1, bitorder="little")


def _integer_panels(op: Op, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
    """Four vectors of column sums, four of zero points, and the signed codes."""
    shift = signed_shift(op.w.dtype)
    terms = fold_offsets(op, arrays, w_shift=shift)
    codes = _padded(arrays[op.w.name].view(np.uint8) ^ np.uint8(-shift), VECTOR_BYTES, 1)
    count = len(codes) // VECTOR_BYTES
    fixed = [
        _padded(term.astype("<i4"), VECTOR_BYTES).view(np.uint8).reshape(count, 4, VECTOR_BYTES)
        for term in (terms.column_sums, terms.w_zero_point)
    ]
    # Byte 4 i + j is channel 64 j + i, so that the interleaved sums come out in the channels' order.
    ordered = codes.reshape(count, 4, WORDS, -1).transpose(0, 3, 2, 1).reshape(count, -1, VECTOR_BYTES)
    return np.concatenate([*fixed, ordered], axis=1)
