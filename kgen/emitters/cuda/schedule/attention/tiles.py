"""How attention's kernels divide their work and their shared memory."""

import itertools
from dataclasses import dataclass
from functools import cached_property

from kgen.emitters.cuda.schedule.attention.operands import SUB_BLOCK, Product
from kgen.emitters.cuda.schedule.launches import round_up
from kgen.emitters.cuda.schedule.tiles import K_BYTES, RUN, SWIZZLE_ALIGNMENT, WARP, most_registers
from kgen.ir.compute import INT8
from kgen.spec.dtypes import F32, DType

WIDTHS = (64, 128, 256)  # heads are padded to one of these in shared memory

_ROW_BYTES = 24  # of a `RowLimits`
_TERM_BYTES = 8  # a scale and an offset
_BARRIER_BYTES = 16


@dataclass(frozen=True)
class MergeTiles:
    """A record is a row's sums over some keys, then its greatest score and the sum of its weights."""

    y_type: DType
    sinks_type: DType | None
    width: int

    ways = 8  # threads that share the splits of the same columns

    @property
    def record_floats(self) -> int:
        return self.width + 8

    @property
    def threads(self) -> int:
        return self.width // RUN * self.ways

    @property
    def words(self) -> list[object]:
        return ["attention_merge", self.y_type, f"d{self.width}"]


@dataclass(frozen=True)
class AttentionTiles:
    """A block takes `tile_m` rows, each a query with one of the heads of a KV head, and `tile_n` keys at a time."""

    results: MergeTiles
    q_type: DType
    block: int  # that q is quantized in, or 0
    scores: Product
    values: Product
    mask_type: DType | None
    tables: tuple[str, ...]  # the inputs that hold pages, lengths and positions
    kernel: str
    tile_m: int
    tile_n: int
    warps_m: int
    warps_n: int
    uses_tma: bool = False

    stages = 2
    cluster = 1
    compute, group, padded_group = INT8, 0, 0  # as the template that quantizes activations asks

    @property
    def width(self) -> int:
        return self.results.width

    @property
    def is_paged(self) -> bool:
        return "qo_indptr" in self.tables

    @property
    def checks_tables(self) -> bool:
        """Then one more block does that."""
        return self.is_paged or "key_lengths" in self.tables

    @property
    def sides(self) -> dict[str, Product]:
        return {"k": self.scores, "v": self.values}

    @property
    def promotes(self) -> bool:
        """Whether tensor cores sum only one tile of V, and those sums are added in float32."""
        return self.results.y_type == F32

    @property
    def threads(self) -> int:
        return self.warps_m * self.warps_n * WARP

    @property
    def bands(self) -> int:
        """Of 16 rows, in a warp."""
        return self.tile_m // self.warps_m // 16

    @property
    def registers(self) -> int:
        """An estimate, of the sums, the scores or their planes, and the rest."""
        scores = self.tile_n // self.warps_n // 2
        held = max(scores, scores * self.values.left_planes // 2 + 32 * (self.promotes and self.kernel == "wgmma"))
        return self.bands * (self.width // 2 + max(held, 32 * bool(self.scores.format or self.values.format))) + 72

    @property
    def most_registers(self) -> int:
        return most_registers(self.threads)

    def plane_bytes(self, product: Product, rows: int) -> int:
        """Rows are cut into boxes of 128 swizzled bytes."""
        return rows * round_up(self.width * product.dtype.size, K_BYTES)

    def _staged_bytes(self, product: Product) -> int:
        if not product.format:
            return self.plane_bytes(product, self.tile_n) * product.is_direct
        # A row's last span is read whole, and in words, so reads may pass the last row's end.
        beyond = max(part.row_bytes(product.span // product.format.weights) for part in product.format.parts)
        return self.tile_n * sum(product.pitches(self.width)) + round_up(beyond + 8, 16)

    @cached_property
    def in_stage(self) -> dict[str, int]:
        """Where K and V lie in a stage of the ring. What tensor cores read comes first, to be aligned."""
        first, second = sorted(self.sides, key=lambda name: not self.sides[name].is_direct)
        return {first: 0, second: self._staged_bytes(self.sides[first])}

    @property
    def stage_bytes(self) -> int:
        return round_up(sum(map(self._staged_bytes, self.sides.values())), SWIZZLE_ALIGNMENT)

    @cached_property
    def offsets(self) -> dict[str, int]:
        """In shared memory. The warps' records take the place of all this at the end."""
        terms = self.width // SUB_BLOCK * _TERM_BYTES * self.scores.dtype.is_integer
        sizes = {"ring": self.stages * self.stage_bytes}
        sizes["q"] = self.scores.left_planes * self.plane_bytes(self.scores, self.tile_m)
        for name, product in self.sides.items():
            sizes[name] = product.cache_planes * self.plane_bytes(product, self.tile_n) * (not product.is_direct)
        sizes |= {"q_terms": terms * self.tile_m, "k_terms": terms * self.tile_n, "rows": _ROW_BYTES * self.tile_m}
        return dict(zip([*sizes, "end"], itertools.accumulate(sizes.values(), initial=0), strict=True))

    @property
    def barriers_offset(self) -> int:
        return max(self.offsets["end"], self.warps_n * self.tile_m * self.results.record_floats * 4)

    @property
    def shared_bytes(self) -> int:
        return self.barriers_offset + (self.stages * _BARRIER_BYTES + SWIZZLE_ALIGNMENT) * (self.kernel == "wgmma")

    @property
    def words(self) -> list[object]:
        held = dict.fromkeys(product.cache.name for product in self.sides.values())
        kind = ["paged_attention" if self.is_paged else "attention", self.q_type, *["a8"] * bool(self.block), *held]
        return [*kind, f"d{self.width}", self.kernel, *["tma"] * self.uses_tma, f"{self.tile_m}x{self.tile_n}"]
