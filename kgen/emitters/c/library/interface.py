"""An op as a C program sees it: its tensors, its structs and its functions."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from kgen.emitters.c.library.call import LibraryCall, library_call
from kgen.ir.attention import is_paged
from kgen.ir.axes import roles
from kgen.ir.op import Op, Slot, Tensor
from kgen.spec.dtypes import BF16, F16, F32, I32, U8
from kgen.spec.format_bits import FLOAT_DTYPES
from kgen.spec.format_layout import BLOCKS, Part

X_TYPES = (F32, F16, BF16)

# Programs are compiled with these numbers, so a new status goes last.
STATUSES = {
    "OK": "done",
    "WRONG_PROCESSOR": "this processor lacks every instruction set that the library was built for",
    "NOT_BUILT": "the kernel for this type of x or this bias is missing; kgen build --complete has all",
    "BAD_SIZE": "a size or an attribute is out of range, the sizes do not fit together, or K is not whole blocks",
    "NULL_POINTER": "a pointer is NULL",
    "WRONG_LENGTH": "a buffer is too short, or weights are too long, for these sizes",
    "MISALIGNED": "a tensor is not aligned to its element, or packed to KGEN_PACKED_ALIGNMENT",
    "OVERLAP": "an output or the workspace overlaps another buffer",
    "SHORT_WORKSPACE": "the workspace is shorter than its size query says",
    "BAD_VALUE": "a scale is 0 or not finite, a zero point is out of range, a code is NaN, or groups are out of order",
    "SUM_TOO_LONG": "with these values an integer sum could wrap; split K",
    "WRONG_PACKING": "not packed for this op, N, K, instruction set and build; pack again",
    "BAD_INDEX": "an index lies outside its table, or a length or a page of attention is out of range",
}

# The words of C and C++, and the macros of compilers and usual headers that are in lower case.
_RESERVED = re.compile(
    "alignas|alignof|and|and_eq|asm|auto|bitand|bitor|bool|break|case|catch|char(8_t|16_t|32_t)?|class|compl|complex|"
    "concept|const(eval|expr|init)?|continue|co_(await|return|yield)|decltype|default|delete|do|double|else|enum|errno|"
    "explicit|export|extern|false|float|for|friend|goto|if|inline|int|linux|long|mutable|namespace|new|noexcept|"
    "noreturn|not|not_eq|nullptr|operator|or|or_eq|private|protected|public|register|requires|restrict|return|short|"
    r"signed|sizeof|static|static_assert|\w+_cast|std(in|out|err)|struct|switch|template|this|thread_local|throw|true|"
    r"try|typedef|typeid|typename|typeof(_unqual)?|union|unix|unsigned|using|virtual|void|volatile|wchar_t|while|xor|"
    r"xor_eq|kgen_\w+|[^a-z]+"
)


@dataclass(frozen=True)
class Member:
    """Of an op's struct."""

    slot: Slot
    role: str  # as native code names it
    remark: str
    part: Part | None = None
    tensor: Tensor | None = None  # in a format, whose array it is


class StructField(NamedTuple):
    declaration: str
    remark: str


_COMMON_FIELDS = [StructField("int threads;", "at most"), StructField("kgen_type x_type;", "as in kgen_problem")]


class Function(NamedTuple):
    name: str
    prototype: str
    arguments: str  # that it passes on


class LibraryInterface(NamedTuple):
    prefix: str
    summary: str
    problem: list[StructField]  # empty if it takes a kgen_problem
    constants: list[StructField]
    tensors: list[StructField]
    functions: list[Function]


def members(call: LibraryCall) -> tuple[list[Member], list[Member]]:
    """Those that pack takes, the weights first; and those that run takes, with the outputs last."""
    op, packed = call.op, call.packed
    weight_axes = {axis for w in packed for axis in w.layout}
    followers = {tensor.name for tensor in op.tensors if tensor.follows_x} | {op.x.name}
    constants, tensors = list[Member](), list[Member]()
    for tensor in op.formatted:
        (constants if tensor in packed else tensors).extend(_stored(tensor))
    for slot in (*op.input_slots, *op.output_slots):
        is_output = slot in op.output_slots
        marks = {"OUTPUT": is_output, "WEIGHTS": slot in (w.slot for w in packed), "SCALE": slot.role == "scale"}
        role = next((role for role, holds in marks.items() if holds), "INDEX" if op.owner(slot).indexes else "DATA")
        dtype = "x_type" if slot.name in followers and len(op.x.choices) > 1 else slot.dtype
        blocks = op.owner(slot).blocks if slot.role != "data" else {}
        axes = (f"{axis} / {blocks[axis]}, rounded up" if axis in blocks else axis for axis in slot.layout)
        is_constant = packed and set(slot.layout) <= weight_axes and not (is_output or slot.name in followers)
        remark = _rows_remark(op.owner(slot), slot) if op.owner(slot).format else f"{dtype} [{', '.join(axes) or 1}]"
        remark += ", updated in place" * (slot in op.destinations)
        (constants if is_constant else tensors).append(Member(slot, role, remark))
    return constants, tensors


def _stored(tensor: Tensor) -> list[Member]:
    fmt, name, found = tensor.format, tensor.name, []
    assert fmt is not None
    *leading, k = tensor.layout
    for part in fmt.parts:
        slot = Slot(name if part.name == BLOCKS else f"{name}_{part.name}", U8, ())
        remark = _part_remark(part, fmt.weights, leading[-1] if leading else "1", k)
        found.append(
            Member(slot, "PART", f"for each [{', '.join(leading[:-1])}], " * (len(leading) > 1) + remark, part, tensor)
        )
    if fmt.group_index:
        slot = Slot(f"{name}_{fmt.group_index}", I32, (k,))
        remark = f"i32 [{k}], which must be {k.lower()} / {fmt.weights}; may be left out"
        found.append(Member(slot, "GROUP_INDEX", remark, None, tensor))
    return found


def _rows_remark(y: Tensor, slot: Slot) -> str:
    """Of an output in a format, each of whose arrays has its rows of bytes one after another."""
    assert y.format is not None
    *leading, k = y.layout
    part = y.format.parts[y.parts.index(slot)]
    blocks = f"{k} / {y.format.weights} blocks of {part.block_bytes} bytes" + f", and {part.row_bytes(0)} more" * bool(
        part.row_bytes(0)
    )
    return f"for each [{', '.join(leading) or 1}], {blocks if part.block_bytes else f'{part.row_bytes(0)} bytes'}"


def _part_remark(part: Part, weights: int, n: str, k: str) -> str:
    once = part.row_bytes(0)
    if part.name == BLOCKS:
        return f"{n} rows of {k} / {weights} blocks of {part.block_bytes} bytes" + f", and {once} more" * bool(once)
    text = f"{part.element or 'fields'}: "
    if part.block_bits:
        text += f"{part.block_bits} bits for every {weights} weights of a row"
    else:
        text += f"{part.head_bits} bits for {'the tensor' if part.per_tensor else 'each row'}"
    if part.transposed:
        words = "" if part.element in FLOAT_DTYPES else f", in 32-bit words along {n if part.along_n else k}"
        text += f", with {n} last{words}"
    return text + "; may be left out" * (part.default is not None)


def _names(wanted: Iterable[str], taken: Iterable[str] = ()) -> list[str]:
    """As C takes them, and all different."""
    names = list(taken)
    first = len(names)
    for name in wanted:
        name += "_" * bool(_RESERVED.fullmatch(name))
        while name in names:
            name += "_"
        names.append(name)
    return names[first:]


def _fields(given: list[Member]) -> list[StructField]:
    names = (member.slot.name.removesuffix(".bytes").removesuffix(f".{BLOCKS}").replace(".", "_") for member in given)
    pairs = zip(given, _names(names), strict=True)
    return [StructField(f"kgen_{'output' if m.role == 'OUTPUT' else 'input'} {name};", m.remark) for m, name in pairs]


def interface(op: Op, is_complete: bool) -> LibraryInterface:
    call, prefix = library_call(op), f"kgen_{op.name}"
    constants, tensors = members(call)
    fields = list(zip(call.fields, _names((field.name for field in call.fields), ("threads", "x_type")), strict=True))
    sizes = {key: text.format(f"problem.{name}") for field, name in fields for key, text in field.symbols.items()}
    problem = "kgen_problem" if call.is_matrix else f"{prefix}_problem"

    def function(name: str, lines: list[str], arguments: str) -> Function:
        start = f"kgen_status {prefix}_{name}("
        whole = f"{start}{problem} problem, {', '.join(lines)})"
        if len(whole) >= 120:
            whole = f"{start}\n    {problem} problem, " + ",\n    ".join(lines) + ")"
        packs = name.startswith("pack")  # and so reads only the sizes of the weights
        read = [
            "1" if packs and all(key not in w.layout for w in call.packed) else text for key, text in sizes.items()
        ] or ["0"]
        x_type = "KGEN_FIRST_TYPE" if packs else "problem.x_type"
        return Function(
            name, whole, f"(request){{(const int64_t[]){{{', '.join(read)}}}, problem.threads, {x_type}}}, {arguments}"
        )

    workspace, passed = "void *workspace, size_t workspace_bytes", "workspace, workspace_bytes"
    query = function("workspace_bytes", ["size_t *bytes"], "bytes")
    given = f"const {prefix}_tensors *tensors"
    if constants:
        pack = [f"const {prefix}_constants *constants", f"void *packed, size_t packed_bytes, {workspace}"]
        run = ["const void *packed, size_t packed_bytes", f"{given}, {workspace}"]
        functions = [
            function("pack_bytes", ["size_t *packed_bytes, size_t *workspace_bytes"], "packed_bytes, workspace_bytes"),
            function("pack", pack, f"constants, packed, packed_bytes, {passed}"),
            query,
            function("run", run, f"packed, packed_bytes, tensors, {passed}"),
        ]
    else:
        functions = [query, function("run", [given, workspace], f"NULL, 0, tensors, {passed}")]
    if spatial := roles(op).spatial:
        functions.insert(0, function("output_sizes", [f"int64_t sizes[{len(spatial)}]"], "sizes"))
    own = [StructField(f"{field.declaration.format(name)};", field.remark) for field, name in fields]
    summary = _summary(op, is_complete)
    return LibraryInterface(
        prefix, summary, [] if call.is_matrix else own + _COMMON_FIELDS, _fields(constants), _fields(tensors), functions
    )


def built_types(op: Op, is_complete: bool) -> list[Op]:
    """The op for each type of x that a build has."""
    if len(op.x.choices) < 2:
        return [op]
    return [op.with_x_dtype(dtype) for dtype in (op.x.choices if is_complete or not op.is_gemm else [op.x.dtype])]


def _summary(op: Op, is_complete: bool) -> str:
    facts = [
        f"{op.name}: {op.kind}",
        *(f"{tensor.name} is in {tensor.format.name}" for tensor in op.tensors if tensor.format),
    ]
    if op.kind == "attention":
        facts += ["Bounds is B + 1"] * is_paged(op)
    else:
        facts += (f"{output.name} = {fusion}" for output, fusion in zip(op.outputs, op.fusions, strict=True))
    if op.kind == "convolution":
        role = roles(op)
        facts.append(f"{op.w.name} has only one group's {role.n if op.transposed else role.summed[0]}")
    if len(op.x.choices) > 1:
        facts.append(f"x_type is {' or '.join(str(one.x.dtype) for one in built_types(op, is_complete))}")
    return ". ".join(facts)
