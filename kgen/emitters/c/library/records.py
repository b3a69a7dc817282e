"""An op as the library's own code sees it: the numbers that plan its jobs, and the kernels that run them."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kgen.emitters.c import epilogue as c_epilogue
from kgen.emitters.c.attention import attention_kernels
from kgen.emitters.c.decode import decode_kernels
from kgen.emitters.c.gemm import built_variants, dense_form, foldings, gemm_kernels
from kgen.emitters.c.gemm_sources import packer_kernels
from kgen.emitters.c.igemm import igemm_kernels
from kgen.emitters.c.isa import Isa
from kgen.emitters.c.iterator import iterator_kernels
from kgen.emitters.c.layer_kernels import LayerKernels
from kgen.emitters.c.library.call import library_call
from kgen.emitters.c.library.interface import X_TYPES, Member, built_types, members
from kgen.emitters.c.method import Integers, method_for
from kgen.emitters.c.packing.weights import WeightsPacking
from kgen.emitters.c.plan_records import FIRST_BUFFER, PlanWriter, c_list
from kgen.emitters.matrices import is_wide, longest_sum, sum_limit
from kgen.emitters.source import Source
from kgen.ir.axes import roles
from kgen.ir.dims import Assumption, Symbolic, volume
from kgen.ir.epilogue import epilogue
from kgen.ir.op import Op, Slot, Tensor
from kgen.ir.plan import OpStage, PlannedCall
from kgen.ir.scaled_blocks import rows_of_a_scale
from kgen.ir.shapes import expanded
from kgen.spec.dtypes import I32
from kgen.spec.format_bits import FLOAT_DTYPES
from kgen.spec.format_layout import BLOCKS, TYPE_BITS, Part

Fields = dict[str, Any]

_FOLDED = {
    "offset": c_epilogue.OFFSET,
    "column_sums": c_epilogue.COLUMN_SUMS,
    "folded_zero_point": c_epilogue.W_ZERO_POINT,
}


def tag(source: Source) -> str:
    """What tells a kernel's symbol in the library from the others'."""
    return hashlib.sha256(f"{source.name} {source.machine} {source.text}".encode()).hexdigest()[:16]


def op_records(op: Op, isa: Isa, is_complete: bool) -> tuple[str, list[Source]]:
    """An `op_record` for each type of x, as the entries of a list in C, and the kernels that they name.

    A complete build has a second for a bias that is too large to be folded.
    """
    writers = [_RecordWriter(one, isa, is_complete, False) for one in built_types(op, is_complete)]
    if is_complete and writers[0].folding and epilogue(op).bias:
        writers.append(_RecordWriter(op, isa, is_complete, True))
    text = "\n".join(writer.text() for writer in writers)
    return text, list(dict.fromkeys(source for writer in writers for source in writer.sources))


def _braced(fields: Mapping[str, Any]) -> str:
    return "{" + (", ".join(f".{name} = {_number(value)}" for name, value in fields.items() if value) or "0") + "}"


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, bool) else value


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
            "places": part.order and c_list("int", map(part.order.index, range(len(part.order)))),
        }
    )


class _RecordWriter:
    def __init__(self, op: Op, isa: Isa, is_complete: bool, has_wide_bias: bool) -> None:
        self.op, self.isa, self.is_complete, self.has_wide_bias = op, isa, is_complete, has_wide_bias
        self.call = call = library_call(op)
        self.sources: list[Source] = []
        dense = next((stage.op for stage in call.stages if call.is_dense(stage)), None)
        self.matmuls = {gemm.op.w.name: gemm.op for gemm in dense_form(dense).gemms} if dense else {}
        self.form = next(iter(self.matmuls.values()), None)
        self.folding = next(foldings(self.form, isa)) if self.form else None
        self.constants, tensors = members(call)
        slots = c_epilogue.extra_slots(self.form, self.folding) if self.form else []
        self.folded = [Member(slot, "FOLDED", "") for slot in slots if slot in _FOLDED.values()]
        read = {found.key for each in call.plan.calls for found in each.slices.values()}
        places = [Member(t.places, "PLACES", "") for t in op.formatted if t.places and t.places.name in read]
        self.members = [*self.constants, *self.folded, *tensors, *places]
        self.given_count = len(self.members) - len(places)

        # What the plan calls each member. Packed weights take the place of their format's first array.
        self.numbers = {_plan_name(member): number for number, member in enumerate(self.members)}
        self.numbers |= {w.name: self.numbers[w.parts[0].name] for w in call.packed if w.format}
        spaces = [("output" if member.role == "OUTPUT" else "input", _plan_name(member)) for member in self.members]
        self.plan = PlanWriter(call.plan, spaces)
        self.register = self.plan.program.register

    def index(self, slot: Slot | None) -> int | str:
        return self.numbers.get(slot.name, "NONE") if slot else "NONE"

    def kernel_set(self, kernels: LayerKernels, numbers: Sequence[int]) -> str:
        def symbol(role: str, source: Source) -> str:
            self.sources.append(source)
            return f"kernel_{tag(source)}"

        return f"&(const kgen_kernel_set){kernels.initializer(numbers, symbol)}"

    def text(self) -> str:
        op, shapes = self.op, self.call.shapes
        sizes = dict(zip(op.output.layout, shapes[op.output.name], strict=False))
        spatial = [self.register(sizes[axis]) for axis in roles(op).spatial]
        fields = {
            "isa": f"ISA_{self.isa.name.upper()}",
            "x_type": len(op.x.choices) > 1 and 1 + X_TYPES.index(op.x.dtype),
            "has_wide_bias": self.has_wide_bias,
            "constant_count": len(self.constants),
            "packed_count": len(self.constants) + len(self.folded),
            "given_count": self.given_count,
            "tensor_count": len(self.members),
            "spatial_count": len(spatial),
            "output_sizes": spatial and c_list("int64_t", spatial),
            **(self._packing(self.form) if self.form else self._sum_check()),
        }
        tensors = c_list("tensor_record", map(self._tensor, self.members), "\n        ")
        # The plan comes last, when all the registers of the others are in its size program.
        lines = [_braced(fields)[1:-1], f".tensors = {tensors}", f".plan = {self._plan()}"]
        return "&(const op_record){\n" + "".join(f"    {line},\n" for line in lines) + "},"

    def _tensor(self, member: Member) -> str:
        op, slot, tensor, shapes = self.op, member.slot, member.tensor, self.call.shapes
        fields: Fields = {"name": f'"{slot.name}"', "role": f"ROLE_{member.role}", "bytes": slot.dtype.size}
        if tensor and tensor.format:
            *matrices, n, k = (1, *shapes[tensor.name])
            self._require_whole_blocks(tensor)
            fields |= {"n": self.register(n), "k": self.register(k), "block_weights": tensor.format.weights}
            fields["part"] = member.part and _part(member.part, tensor.format.short_last_block)
            return _braced(fields | {"count": self.register(volume(matrices) if member.part else k)})
        if limits := member.role == "DATA" and slot.dtype.is_integer and op.limits(slot):
            fields |= {"low": int(limits[0]), "high": int(limits[1])}
        if member.role == "INDEX":
            table = next(each for each in op.tensors if op.owner(slot).indexes in each.layout)
            fields["wraps"] = op.wraps_indices
            axes = expanded(table.layout, len(shapes[table.name]))
            fields["n"] = self.register(shapes[table.name][axes.index(str(op.owner(slot).indexes))])
        shape = shapes[op.output.name][-1:] if member.role == "FOLDED" else shapes[slot.name]
        fields |= {"is_signed": slot.dtype.low < 0, "is_scalar": not slot.layout}
        return _braced(fields | {"count": self.register(volume(shape))})

    def _require_whole_blocks(self, tensor: Tensor) -> None:
        """A GEMM fills x up with zeros to a whole super-block, so a short last block may end within that."""
        fmt, form = tensor.format, self.matmuls.get(tensor.name)
        assert fmt is not None
        is_filled = form and method_for(form, self.isa).super_block % fmt.weights == 0
        rest = self.call.shapes[tensor.name][-1] % (fmt.k_multiple if is_filled else fmt.weights)
        if isinstance(rest, Symbolic):
            self.plan.program.require(Assumption(rest, "=="))

    def _kernels(self, stage: OpStage) -> tuple[LayerKernels, Sequence[int]]:
        """With the numbers of the variants that are built."""
        op, isa = stage.op, self.isa
        if self.call.is_dense(stage):
            folding = self.folding and replace(self.folding, wide_bias=self.has_wide_bias)
            kernels = gemm_kernels(op, isa, (WeightsPacking(folding),) * len(self.matmuls))
            return kernels, built_variants(kernels, self.is_complete)
        strided = igemm_kernels if op.is_gemm else attention_kernels if op.kind == "attention" else iterator_kernels
        kernels = decode_kernels(op, isa) if op.is_decode else strided(op, isa)
        numbers = range(len(kernels.variants))
        if op.is_gemm and not self.is_complete and (roles(op).n,) == op.output.layout[-1:]:
            return kernels, [number for number in numbers if not kernels.variant(number).transposes]
        return kernels, numbers

    def _plan(self) -> str:
        stages, variants = self.call.stages, {}

        def constant(call: PlannedCall, name: str) -> tuple[int, int]:
            return FIRST_BUFFER + self.numbers[stages[call.layer].slots.get(name, name)], 0

        for call in self.call.plan.calls:
            kernels, variants[kernels] = self._kernels(stages[call.layer])
            self.plan.add(call, kernels, constant)
        return self.plan.initializer(lambda kernels: self.kernel_set(kernels, variants[kernels]), checks_indices=False)

    def _operands(self) -> Fields:
        x, w = self.op.x, self.op.w
        slots = {"x": x.slot, "w": w.slot, "x_zero_point": x.zero_point, "w_zero_point": w.zero_point}
        return {name: self.index(slot) for name, slot in slots.items()}

    def _sum_check(self) -> Fields:
        """Of an integer GEMM whose weights come with each call."""
        op = self.op
        if not (op.is_gemm and (op.sum_type == I32 or is_wide(op))):
            return {}
        k = next(call.problem.k for call in self.call.plan.calls if call.problem.op.is_gemm)
        return self._operands() | {"k": self.register(k), "safe_k": longest_sum(op, {}), "sum_limit": sum_limit(op)}

    def _packing(self, form: Op) -> Fields:
        op, isa, method = self.op, self.isa, method_for(form, self.isa)
        weights = [self._weights(w) for w in self.call.packed]
        fields: Fields = {"weight_count": len(weights), "lanes": isa.lanes}
        if isinstance(method, Integers):
            bias = epilogue(op).bias
            fields |= {"folds": True, "x_shift": method.x_shift, "w_shift": method.w_shift}
            fields |= {name: self.index(slot) for name, slot in _FOLDED.items()}
            fields["bias"] = self.index(bias.slot if bias else None)
        fields |= self._operands()
        # All that decides what pack writes, but for the library's own code, whose version comes first.
        slots = [member.slot for member in (*self.constants, *self.folded)]
        own = [(w.format, w.dtype, w.layout, each["packer"]) for w, each in zip(self.call.packed, weights, strict=True)]
        identity = hashlib.sha256(f"1 {op.name} {own} {isa.name} {fields} {slots}".encode()).hexdigest()[:16]
        listed = c_list("weights_record", map(_braced, weights))
        return fields | {"k": weights[0]["k"], "weights": listed, "identity": f"0x{identity}u"}

    def _weights(self, w: Tensor) -> Fields:
        is_transposed = w.layout[-1:] != roles(self.op).summed
        *matrices, n, k = self.call.shapes[w.name][:: -1 if is_transposed else 1]
        sizes = {name: self.register(size) for name, size in (("count", volume(matrices)), ("n", n), ("k", k))}
        packer = self.kernel_set(packer_kernels(self.matmuls[w.name], self.isa), [0])
        if w.blocks and w.scale:
            sizes |= {
                "scale": self.numbers[w.scale.name],
                "block_n": rows_of_a_scale(w),
                "block_k": w.blocks[w.layout[1]],
            }
        return sizes | {
            "packer": packer,
            "w": self.numbers[w.name],
            "part_count": len(w.parts),
            "is_transposed": is_transposed,
        }


def _plan_name(member: Member) -> str:
    return f"{member.tensor.name}.{member.part.key}" if member.tensor and member.part else member.slot.name
