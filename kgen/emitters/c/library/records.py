"""An op as the library's own code sees it: the numbers that plan its jobs, and the kernels that run them."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from kgen.emitters.c import epilogue as c_epilogue
from kgen.emitters.c.decode import decode_kernels
from kgen.emitters.c.gemm import built_variants, foldings, gemm_kernels, packer_kernels
from kgen.emitters.c.isa import Isa
from kgen.emitters.c.iterator import iterator_kernels
from kgen.emitters.c.layer_kernels import LayerKernels, size_terms
from kgen.emitters.c.library.interface import X_TYPES, Member, built_types, members
from kgen.emitters.c.method import Integers, method_for
from kgen.emitters.c.planner_records import RowsSet, RowsVariant
from kgen.emitters.offsets import Folding
from kgen.emitters.source import Source
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot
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


class _RecordWriter:
    def __init__(self, op: Op, isa: Isa, is_complete: bool) -> None:
        self.op, self.isa, self.is_complete = op, isa, is_complete
        self.sources: list[Source] = []
        self.constants, self.tensors = members(op)
        self.folded: list[Member] = []

    @property
    def members(self) -> list[Member]:
        return [*self.constants, *self.folded, *self.tensors]

    def index(self, slot: Slot | None) -> int | str:
        return next((at for at, m in enumerate(self.members) if m.slot == slot and not m.part), "NONE")

    def kernel_set(self, kernels: LayerKernels, numbers: Sequence[int]) -> str:
        def symbol(role: str, source: Source) -> str:
            self.sources.append(source)
            return f"kernel_{kernels.kernel_set.member if role == 'run' else role}_{tag(source)}"

        return f"&(const kgen_kernel_set){kernels.initializer(numbers, symbol)}"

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
                **({"is_signed": slot.dtype.low < 0, "low": int(limits[0]), "high": int(limits[1])} if limits else {}),
                "part": member.part and _part(member.part, bool(self.op.format and self.op.format.short_last_block)),
            }
        )

    def _kernels(self, kernels: LayerKernels, numbers: Sequence[int]) -> str:
        places = {member.slot.name: at for at, member in enumerate(self.members) if not member.part}
        slots = _list("int", (places.get(name or "", 0) for name in kernels.slots))  # a format's parts come first
        return _braced({"set": self.kernel_set(kernels, numbers), "slots": slots})

    def _dequantize(self) -> Fields:
        """An item is as many rows as a panel has, which are made canonical together."""
        op, isa, kernels = self.op, self.isa, decode_kernels(self.op, self.isa)
        rows = RowsSet.from_buffer_copy(kernels.kernel_set.rows)
        rows.item_rows, rows.panel_bytes = isa.lanes, size_terms([(1, isa.lanes * op.output.dtype.size)])
        weights = LayerKernels(op, isa, [], [(RowsVariant(), kernels.variants[0])], rows=rows)
        return {"kind": "KIND_DEQUANTIZE", "weights": self.kernel_set(weights, [0]), "kernels": ["{0}"]}

    def _elementwise(self) -> Fields:
        kind = "KIND_REDUCE" if self.op.is_dynamic else "KIND_MAP"
        return {"kind": kind, "kernels": [self._kernels(iterator_kernels(self.op, self.isa), [0])]}

    def _matmul(self) -> Fields:
        op, isa = self.op, self.isa
        method, usual = method_for(op, isa), next(foldings(op, isa))
        is_transposed = op.w.layout[0] == "K"
        fields: Fields = {
            "kind": f"KIND_{type(method).__name__.upper()}",
            "w": 0 if op.format else self.index(op.w.slot),
            "is_transposed": is_transposed,
            "weights": self.kernel_set(packer_kernels(op, isa), [0]),
        }
        built = [usual]
        if isinstance(method, Integers) and usual:
            built += [replace(usual, wide_bias=True)] * bool(self.is_complete and epilogue(op).bias)
            fields |= self._folds(method, usual)
        # All that decides what pack writes, but for the library's own code, whose version comes first.
        packing = f"1 {op.name} {op.format} {op.w.dtype} {isa.name} {fields} {[*self.constants, *self.folded]}"
        fields["identity"] = f"0x{hashlib.sha256(packing.encode()).hexdigest()[:16]}u"
        sets = (gemm_kernels(op, isa, folding) for folding in built)
        kernels = [self._kernels(one, built_variants(one, self.is_complete)) for one in sets]
        return fields | {"kernels": kernels}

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
        }
