"""Which attention ops have a meaning."""

from collections.abc import Collection, Iterator

from kgen.ir.attention import DENSE, PAGE_TABLE, PAGED, POSITIONS, caches, is_paged
from kgen.ir.op import Layout, Op, Tensor
from kgen.spec.document import Keys, suggest
from kgen.spec.dtypes import BOOL, FLOATS, I32
from kgen.spec.expr import Name

MAX_CACHE_ARRAYS = 16  # of the format of K or V

Fault = tuple[Keys, str]


def operand_names(inputs: Collection[str]) -> list[str]:
    """Of q, K and V."""
    return list(PAGED if any(name in PAGED and name not in DENSE for name in inputs) else DENSE)[:3]


def name_faults(inputs: Collection[str]) -> Iterator[Fault]:
    operands = operand_names(inputs)
    known, needed = (PAGED, [*operands, *PAGE_TABLE]) if operands[1] in PAGED else (DENSE, operands)
    for name in (name for name in inputs if name not in known):
        yield ("inputs", name), f"{'paged ' * (known is PAGED)}attention has no input {name!r}. {suggest(name, known)}"
    if missing := [name for name in needed if name not in inputs]:
        yield ("inputs",), f"attention needs {', '.join(missing)}"


def attention_faults(op: Op) -> Iterator[Fault]:
    """The first is the one to report."""
    if len(op.outputs) > 1:
        yield ("output",), "attention has one output"
    if op.fusion != Name(op.x.name):
        yield ("fusion",), "attention has no fusion. Remove this key"
    if op.prologue:
        yield ("inputs", "q", "prologue"), "attention has no prologue. Remove this key"
    if op.is_integer:
        yield ("arithmetic",), "attention computes in floats. Remove this key"
    for tensor in op.tensors:
        keys = ("output" if tensor is op.output else "inputs", tensor.name)
        yield from (((*keys, key), problem) for key, problem in _tensor_faults(op, tensor))


def _tensor_faults(op: Op, tensor: Tensor) -> Iterator[tuple[str, str]]:
    name, is_cache = tensor.name, tensor in caches(op)
    wanted = _axes(op, tensor)
    if name == "mask":
        if not set(tensor.layout) <= set(wanted):
            yield "layout", f"a mask has some of the axes {', '.join(wanted)}"
    elif sorted(tensor.layout) != sorted(wanted) or tensor.layout[-1:] != wanted[-1:]:
        order = f", in any order that ends in {wanted[-1]}" if len(wanted) > 2 else ""
        yield "layout", f"expected [{', '.join(wanted)}]{order}"
    if tensor.grid:
        yield "grid", "attention takes no grids. To quantize K or V, give it a `format`"
    if tensor.indexes:
        yield "indexes", "attention knows its tables by their names. Remove this key"
    if tensor.compute_block and tensor is not op.x:
        yield "compute", "only q can be quantized for the products with K"
    if tensor.format and not is_cache:
        yield "format", "only K and V can be in a format"
    elif tensor.format and len(tensor.parts) > MAX_CACHE_ARRAYS:
        yield "format", f"the format of a cache has at most {MAX_CACHE_ARRAYS} arrays"
    elif not tensor.format:
        dtypes = (I32,) if name in (*PAGE_TABLE, *POSITIONS) else (*FLOATS, BOOL) if name == "mask" else FLOATS
        if tensor.dtype not in dtypes:
            yield "dtype", f"{name} is {' or '.join(map(str, dtypes))}" + ", or in a `format`" * is_cache


def _axes(op: Op, tensor: Tensor) -> Layout:
    """There is a B only if q has one, and V may call its head size D."""
    known = PAGED if is_paged(op) else DENSE
    value_axis = "D" if caches(op)[1].layout[-1:] == ("D",) else "Dv"
    axes = (*known["q"][:-1], "Dv") if tensor is op.output else known[tensor.name]
    has_batch = is_paged(op) or "B" in op.x.layout
    return tuple(value_axis if axis == "Dv" else axis for axis in axes if axis != "B" or has_batch)
