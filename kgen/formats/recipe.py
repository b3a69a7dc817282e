"""How the codes and factors of a normal form are computed from a format's fields, in small integer steps.

Every step gives an array of unsigned integers below its `size`, with `entries` for each block, or one for the row
if `entries` is 0. A step with fewer entries than its consumer covers the block evenly. `run` carries the steps out
in NumPy, and they are plain enough to generate native code from; `Field.positions` says where the bits lie.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from kgen.formats.definition import assemble
from kgen.formats.fields import extract
from kgen.spec.format import Blocks, Format
from kgen.spec.format_bits import unsigned
from kgen.spec.format_layout import Field
from kgen.spec.format_value import common_entries, spread


@dataclass(frozen=True)
class Read:
    """The bits of a field, or its trits."""

    field: Field

    @property
    def entries(self) -> int:
        return self.field.count if self.field.place == "block" else 0

    @property
    def size(self) -> int:
        return 3 if self.field.type == "trit" else 1 << self.field.bits


@dataclass(frozen=True)
class Join:
    """low + low.size * high."""

    low: "Step"
    high: "Step"

    @property
    def entries(self) -> int:
        return common_entries(self.low.entries, self.high.entries)

    @property
    def size(self) -> int:
        return self.low.size * self.high.size


@dataclass(frozen=True)
class Remap:
    """table[source]. With a width above 1 the table has rows, and each entry of the source gives a row of entries."""

    source: "Step"
    table: tuple[int, ...]
    size: int
    width: int = 1

    @property
    def entries(self) -> int:
        return self.source.entries * self.width


@dataclass(frozen=True)
class Concat:
    """The entries of each source, one after the other."""

    sources: tuple["Step", ...]

    @property
    def entries(self) -> int:
        return sum(source.entries for source in self.sources)

    @property
    def size(self) -> int:
        return max(source.size for source in self.sources)


@dataclass(frozen=True)
class Assemble:
    """Words that each take an equal share of every fragment's entries, low bits first."""

    fragments: tuple[Field, ...]
    entries: int
    size: int


Step = Read | Join | Remap | Concat | Assemble


def step_dtype(step: Step) -> np.dtype:
    return unsigned((step.size - 1).bit_length())


def sources(step: Step) -> tuple[Step, ...]:
    match step:
        case Join(low, high):
            return low, high
        case Remap(source):
            return (source,)
        case Concat(steps):
            return steps
        case Assemble(fragments):
            return tuple(map(Read, fragments))
    return ()


def stores_digits(step: Step) -> bool:
    """Whether the step reads digits whose base is not a power of two, and no codebook of vectors."""
    bases = set(_bases(step))
    return 0 not in bases and any(base & (base - 1) for base in bases)


def _bases(step: Step) -> Iterator[int]:
    """A table's rows are digits if it has every combination of its entries. Other tables of rows give 0."""
    if isinstance(step, Read):
        yield step.size
    elif isinstance(step, Remap) and step.width > 1:
        base, rows = len(set(step.table)), zip(*[iter(step.table)] * step.width, strict=True)
        yield base if len(set(rows)) == base**step.width else 0
    for source in sources(step):
        yield from _bases(source)


def run(step: Step, fmt: Format, blocks: Blocks, rows: slice) -> np.ndarray:
    """A new array [rows, blocks, entries], or [rows, 1, 1]."""
    if isinstance(step, Read):
        return extract(step.field, fmt.region(step.field, blocks, rows))
    inputs, dtype = [run(source, fmt, blocks, rows) for source in sources(step)], step_dtype(step)
    match step:
        case Join(low):
            first, second = (spread(array.astype(dtype, copy=False), step.entries) for array in inputs)
            if step.size > low.size:
                second *= low.size
            return np.add(first, second, out=first if first.shape == second.shape else None)
        case Remap():
            return _remap(step, inputs[0])
        case Concat():
            return np.concatenate(inputs, axis=-1, dtype=dtype)
    return assemble(list(step.fragments), inputs, step.entries)


def _remap(step: Remap, source: np.ndarray) -> np.ndarray:
    table = np.array(step.table, step_dtype(step))
    if step.width > 1:
        rows = table.view(f"V{step.width * table.itemsize}")
        return rows.take(source).view(table.dtype).reshape(*source.shape[:2], step.entries)
    if table.dtype == source.dtype and np.array_equal(table, np.arange(len(table)) ^ table[0]):
        source ^= table[0]
        return source
    if table.dtype == source.dtype and np.array_equal(table, np.arange(len(table)) + table[0]):
        source += table[0]
        return source
    if table.itemsize == source.itemsize == 1:  # several times faster than `take`, which widens every index
        translated = bytearray(source.data).translate(table.tobytes().ljust(256))
        return np.frombuffer(translated, np.uint8).reshape(source.shape)
    return table.take(source)
