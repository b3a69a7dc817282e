"""An op as the library's own code sees it: the numbers that plan its jobs, and the kernels that run them."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from kgen.emitters.c import epilogue as c_epilogue
from kgen.emitters.c import iterator_tiles
from kgen.emitters.c.blocking import gemv_tile
from kgen.emitters.c.decode import dequantize_source, pack_source
from kgen.emitters.c.gemm import matmul_sources
from kgen.emitters.c.isa import Isa, RegisterTile
from kgen.emitters.c.iterator_kernels import iterated_sources
from kgen.emitters.c.library.interface import X_TYPES, Member, built_types, members
from kgen.emitters.c.method import Integers, method_for
from kgen.emitters.c.packing.formats import PanelLayout, word_size
from kgen.emitters.source import Source
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
from kgen.ir.passes import operand_slots, passes_of
from kgen.ir.problem import MatrixShape
from kgen.packing.offsets import Folding, usual_folding
from kgen.spec.format_bits import FLOAT_DTYPES
from kgen.spec.format_layout import BLOCKS, TYPE_BITS, Part

Fields = dict[str, Any]


def tag(source: Source) -> str:
    """What tells a kernel's symbol in the library from the others'."""
    return hashlib.sha256(f"{source.name} {source.machine} {source.text}".encode()).hexdigest()[:16]


def op_records(op: Op, isa: Isa, is_complete: bool) -> tuple[str, list[Source]]:
    """An `op_record` for each type of x, as the entries of a list in C, and the kernels that they name."""
    writers = [_RecordWriter(one, isa, is_complete) for one in built_types(op, is_complete)]
    text = "\n".join(writer.text() for writer in writers)
    return text, list(dict.fromkeys(source for writer in writers for source in writer.sources))


def _braced(fields: Mapping[str, Any]) -> str:
    return "{" + (", ".join(f".{name} = {_number(value)}" for name, value in fields.items() if value) or "0") + "}"


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else value


def _list(kind: str, items: Iterable[object], apart: str = " ") -> str:
    return f"(const {kind}[]){{{apart * (apart != ' ')}" + f",{apart}".join(map(str, items)) + "}"


def _size(*terms: tuple[int, int]) -> str:
    return _list("size_term", (f"{{{span}, {size}}}" for span, size in (*(t for t in terms if t[1]), (0, 0))))


def _part(part: Part, is_short: bool) -> str:
    bits = TYPE_BITS[part.element] if part.element else 8
    is_whole = part.name == BLOCKS
    return _braced(
        {
            "once_bits": 8 * part.row_bytes(0) if is_whole else part.head_bits,
            "block_bits": 8 * part.block_bytes if is_whole else part.block_bits,
            "block_entries": is_short and part.block_bits // bits,
            "item_bits": part.transposed and (bits if part.along_n or part.element in FLOAT_DTYPES else 32),
            "default_bits": part.default is not None and bits,
            "default_value": part.default,
            "is_per_tensor": part.per_tensor,
            "is_along_n": part.along_n,
            "entry_bits": (part.in_planes or part.less > 0) and bits,
            "less": part.less,
            "borrows": part.borrows,
            "order_count": len(part.order),
            "places": part.order and _list("int", map(part.order.index, range(len(part.order)))),
        }
    )


def _panel_terms(layout: PanelLayout) -> list[tuple[int, int]]:
    far = ((factor.span, layout.lanes * word_size(factor)) for factor in layout.far_factors)
    return [(layout.super_block, layout.record_bytes), *far]


class _RecordWriter:
    def __init__(self, op: Op, isa: Isa, is_complete: bool) -> None:
        self.op, self.isa, self.is_complete = op, isa, is_complete
        self.sources: list[Source] = []
        self.constants, self.tensors = members(op)
        self.folded: list[Member] = []
        self.streamed: frozenset[str] = frozenset()

    @property
    def members(self) -> list[Member]:
        return [*self.constants, *self.folded, *self.tensors]

    def index(self, slot: Slot | None) -> int | str:
        return next((at for at, m in enumerate(self.members) if m.slot == slot and not m.part), "NONE")

    def symbol(self, role: str, source: Source) -> str:
        self.sources.append(source)
        return f"kernel_{role}_{tag(source)}"

    def text(self) -> str:
        op, isa = self.op, self.isa
        own = {"matmul": self._matmul, "dequantize": self._dequantize, "elementwise": self._elementwise}[op.yaml_kind]()
        kernels = own.pop("kernels")
        fields = {
            "isa": f"ISA_{isa.name.upper()}",
            "x_type": len(op.x.choices) > 1 and 1 + X_TYPES.index(op.x.dtype),
            "lanes": isa.lanes,
            "constant_count": len(self.constants),
            "packed_count": len(self.constants) + len(self.folded),
            "tensor_count": len(self.members),
            "kernels_count": len(kernels),
            "part_count": op.format and len(op.format.parts),
            "k_multiple": self._k_multiple(),
            "block_weights": op.format.weights if op.format else 1,
            **{name: (op.allowed("c", name) or [0])[0] for name in ("threads", "block_m", "block_k")},
            **own,
        }
        lists = {"tensors": ("tensor_record", map(self._tensor, self.members)), "kernels": ("kernels_record", kernels)}
        lines = [_braced(fields)[1:-1], *(f".{name} = " + _list(*parts, "\n        ") for name, parts in lists.items())]
        return "&(const op_record){\n" + "".join(f"    {line},\n" for line in lines) + "},"

    def _k_multiple(self) -> int:
        """A matmul fills x up with zeros to a whole record, so a short last block must end within that record."""
        if not (fmt := self.op.format):
            return 1
        is_filled = self.op.is_gemm and method_for(self.op, self.isa).super_block % fmt.weights == 0
        return fmt.k_multiple if is_filled else fmt.weights

    def _tensor(self, member: Member) -> str:
        slot = member.slot
        limits = self.op.limits(slot) if member.role == "DATA" else None
        return _braced(
            {
                "name": f'"{slot.name}"',
                "role": f"ROLE_{member.role}",
                "axes": " | ".join(f"ALONG_{axis}" for axis in slot.layout),
                "bytes": slot.dtype.size,
                "is_streamed": slot.name in self.streamed,
                **({"is_signed": slot.dtype.low < 0, "low": int(limits[0]), "high": int(limits[1])} if limits else {}),
                "part": member.part and _part(member.part, bool(self.op.format and self.op.format.short_last_block)),
            }
        )

    def _kernels(self, sources: Mapping[str, Source], slots: list[int | str], **fields: Any) -> str:
        symbols = {role: self.symbol(role, source) for role, source in sources.items()}
        return _braced(fields | symbols | {"slot_count": len(slots), "slots": _list("int", slots)})

    def _dequantize(self) -> Fields:
        op = self.op
        assert op.format is not None
        return {
            "kind": "KIND_DEQUANTIZE",
            "rows": self.symbol("rows", dequantize_source(op.format, op.output.dtype, self.isa)),
            "super_block": 1,
            "panel_bytes": _size((1, self.isa.lanes * op.output.dtype.size)),
            "pack_scratch_bytes": _size(),
            "kernels": ["{0}"],
        }

    def _elementwise(self) -> Fields:
        shape = MatrixShape(64, 1024, 1)  # of a call that is large enough for every kind of work
        op, problem = iterator_tiles.as_iterated(self.op, shape)
        sources, passes = dict(iterated_sources(op, self.isa)), passes_of(op)
        self.streamed = passes.streamed
        return {
            "kind": f"KIND_{op.kind.upper()}",
            "iterator": self.symbol("iterator", sources.pop("run")),
            "work": int(iterator_tiles.iterator_for(op, problem, self.isa, 1).iterator.work),
            "kept": passes.kept,
            "has_parts": passes.has_parts,
            "nanoseconds": iterator_tiles.nanoseconds(op, problem, self.isa) / (shape.m * shape.n),
            "kernels": [self._kernels(sources, list(map(self.index, operand_slots(op))))],
        }

    def _matmul(self) -> Fields:
        op, isa = self.op, self.isa
        method, foldings = method_for(op, isa), list[Folding | None]([None])
        fields: Fields = {
            "kind": f"KIND_{type(method).__name__.upper()}",
            "w": 0 if op.format else self.index(op.w.slot),
            "is_transposed": op.w.layout[0] == "K",
            "super_block": method.super_block,
            "products": isa.products,
            "panel_bytes": _size((1, isa.lanes)),
            "pack_scratch_bytes": _size((1, int(op.w.layout[0] == "K"))),
        }
        if isinstance(method, Integers):
            usual = usual_folding(op)
            usual = replace(usual, row_sums=usual.row_sums or bool(method.w_shift))
            foldings = [usual, *[replace(usual, wide_bias=True)] * bool(self.is_complete and epilogue(op).bias)]
            fields |= self._folds(method, usual)
        else:
            fields["gemv_rows"] = isa.block_tile.rows
            if op.format:
                factors = method.layout.form.factors
                fields["rows"] = self.symbol("rows", pack_source(op.format, method.layout, isa))
                fields["panel_bytes"] = _size(*_panel_terms(method.layout))
                fields["pack_scratch_bytes"] = _size((1, 1), *((factor.span, 4) for factor in factors))
        # All that decides what pack writes, but for the library's own code, whose version comes first.
        packing = f"1 {op.name} {op.format} {op.w.dtype} {isa.name} {fields} {[*self.constants, *self.folded]}"
        fields["identity"] = f"0x{hashlib.sha256(packing.encode()).hexdigest()[:16]}u"
        tiles = list(self._tiles())
        return fields | {"kernels": [self._tile(*tile, folding) for folding in foldings for tile in tiles]}

    def _folds(self, method: Integers, folding: Folding) -> Fields:
        op, bias = self.op, epilogue(self.op).bias
        made = {
            "offset": c_epilogue.OFFSET,
            "column_sums": c_epilogue.COLUMN_SUMS,
            "folded_zero_point": c_epilogue.W_ZERO_POINT,
        }
        self.folded = [
            Member(slot, "FOLDED", "") for slot in c_epilogue.extra_slots(op, folding) if slot in made.values()
        ]
        given = {"x_zero_point": op.x.zero_point, "w_zero_point": op.w.zero_point, "bias": bias.slot if bias else None}
        return {name: self.index(slot) for name, slot in (made | given).items()} | {
            "x_is_signed": op.x.dtype.low < 0,
            "w_is_signed": op.w.dtype.low < 0,
            "x_shift": method.x_shift,
            "w_shift": method.w_shift,
            "reads_in_place": method.reads_in_place(method.super_block, folding.row_sums),
        }

    def _tiles(self) -> Iterator[tuple[RegisterTile, bool]]:
        """Each with whether it is GEMV."""
        method = method_for(self.op, self.isa)
        yield from ((tile, False) for tile in method.tiles[: None if self.is_complete else 1])
        if not isinstance(method, Integers):
            most = self.isa.block_tile.rows if self.is_complete else 1
            yield from ((gemv_tile(rows), True) for rows in range(1, most + 1))

    def _tile(self, tile: RegisterTile, is_gemv: bool, folding: Folding | None) -> str:
        op, method = self.op, method_for(self.op, self.isa, is_gemv)
        slots = [
            self.index(slot) for slot in (op.x.slot, op.w.slot, op.output.slot, *c_epilogue.extra_slots(op, folding))
        ]
        slots[1] = 0 if op.format else slots[1]
        x_bytes = method.super_block * (1 if self.isa.has_dot else 2) if folding else method.x_bytes(method.super_block)
        return self._kernels(
            matmul_sources(op, self.isa, tile, is_gemv, folding),
            slots,
            is_gemv=is_gemv,
            has_wide_bias=folding and folding.wide_bias,
            **tile._asdict(),
            x_super_block_bytes=x_bytes,
            x_more_bytes=folding and 4,  # a row of integers ends in its sum
            rhs_block_super_block_bytes=method.rhs_block_bytes(method.super_block),
        )
