"""Scalar C, for any target, that unpacks one stored block into normal form, from the format's recipe.

Every loop has a constant length and a constant shift, so that the compiler makes vector code of it.
"""

import itertools
import math
from collections.abc import Iterable, Iterator

from kgen.emitters.literals import table
from kgen.formats.form import Factor
from kgen.formats.normal import reduction
from kgen.formats.recipe import Assemble, Concat, Join, Read, Remap, Step, sources, step_dtype
from kgen.spec.format import Format
from kgen.spec.format_layout import Field

_MOST_WRITTEN_OUT = 32


def c_type(step: Step) -> str:
    return f"uint{8 * step_dtype(step).itemsize}_t"


def step_length(step: Step) -> int:
    """An array of trits is read to the end of its last byte."""
    return math.prod(length for length, _ in step.field.axes) if isinstance(step, Read) else max(step.entries, 1)


def _byte_axes(field: Field) -> Iterator[tuple[int, int]]:
    """The field's axes, with each cut where it comes back to the same bit of a byte."""
    for length, stride in field.axes:
        cycle = 8 // math.gcd(stride, 8)
        if 1 < cycle < length and length % cycle == 0:
            yield from ((length // cycle, stride * cycle), (cycle, stride))
        else:
            yield length, stride


def field_loops(field: Field) -> tuple[str, list[tuple[str, str, str, int]]]:
    """The loops over a field, and what they hold for each entry that is written out.

    That is its index; what the loops add to its byte, and to its position in bits; and that position itself.
    """
    axes = [axis for axis in _byte_axes(field) if axis[0] > 1]
    steps = [math.prod(length for length, _ in axes[index + 1 :]) for index in range(len(axes))]
    written = [index for index, (_, stride) in enumerate(axes) if stride % 8]
    if math.prod(axes[index][0] for index in written) > _MOST_WRITTEN_OUT:
        written = []
    looped = [index for index in range(len(axes)) if index not in written]
    loops = "".join(f"for (unsigned i{index} = 0; i{index} < {axes[index][0]}; i{index}++) " for index in looped)
    entry = "".join(f"{steps[index]} * i{index} + " for index in looped)
    byte = "".join(f" + {axes[index][1] // 8} * i{index}" for index in looped if axes[index][1] % 8 == 0)
    bit = "".join(f"{axes[index][1]} * i{index} + " for index in looped if axes[index][1] % 8)
    points = []
    for point in itertools.product(*(range(axes[index][0]) for index in written)):
        first = sum(steps[index] * at for index, at in zip(written, point, strict=True))
        position = field.start + sum(axes[index][1] * at for index, at in zip(written, point, strict=True))
        points.append((f"{entry}{first}", byte, bit, position))
    return loops, points


class BlockReader:
    def __init__(self, fmt: Format, indices: Iterable[Factor] = ()) -> None:
        """It also gives these indices of the format's codebooks."""
        self.fmt = fmt
        self.weights = fmt.weights
        self.tables: list[str] = []
        self.members: list[str] = []
        self.statements: list[str] = []
        self._arrays: dict[Step, str] = {}
        self._places: set[str] = set()
        plan = reduction(fmt)
        results = {f"factor_{factor.name}": plan.factors[factor.name] for factor in (*plan.form.factors, *indices)}
        for name, step in {"codes": plan.codes, **results}.items():
            self.members.append(f"{c_type(step)} {name}[{step_length(step)}];")
            self._compute(step, f"to->{name}")

    def _array(self, step: Step) -> str:
        if step not in self._arrays:
            for source in sources(step):
                self._array(source)
            name = self._arrays[step] = f"step{len(self._arrays)}"
            self.statements.append(f"{c_type(step)} {name}[{step_length(step)}];")
            self._compute(step, name)
        return self._arrays[step]

    def _compute(self, step: Step, to: str) -> None:
        inputs, count = [self._array(source) for source in sources(step)], max(step.entries, 1)
        match step:
            case Read(field):
                self._read(field, to)
            case Join(low, high):
                ratios = [count // max(source.entries, 1) for source in (low, high)]
                first, second = (f"{a}[i / {s}]" if s > 1 else f"{a}[i]" for a, s in zip(inputs, ratios, strict=True))
                self._loop(count, f"{to}[i] = {first} + {low.size}u * {second};")
            case Remap():
                self._remap(step, inputs[0], to)
            case Concat(steps):
                starts = itertools.accumulate((source.entries for source in steps), initial=0)
                for source, array, start in zip(steps, inputs, starts, strict=False):
                    self._loop(source.entries, f"{to}[{start} + i] = {array}[i];")
            case Assemble(fragments):
                terms, shift = [], 0
                for fragment, array in zip(fragments, inputs, strict=True):
                    ratio = fragment.count // count
                    for entry in range(ratio):
                        terms.append(f"(uint32_t){array}[{ratio} * i + {entry}] << {shift}")
                        shift += fragment.bits
                self._loop(count, f"{to}[i] = {' | '.join(terms)};")

    def _loop(self, count: int, statement: str) -> None:
        self.statements.append(f"for (unsigned i = 0; i < {count}; i++) {statement}")

    def _remap(self, step: Remap, source: str, to: str) -> None:
        count, first = max(step.source.entries, 1), step.table[0]
        if step.width == 1 and all(entry == index ^ first for index, entry in enumerate(step.table)):
            self._loop(count, f"{to}[i] = {source}[i] ^ {first};")
            return
        if step.width == 1 and len(step.table) == 3:  # a trit's; choices become vector code, and a lookup does not
            self._loop(count, f"{to}[i] = {source}[i] > 1 ? {step.table[2]} : {source}[i] ? {step.table[1]} : {first};")
            return
        name = f"remap{len(self.tables)}"
        self.tables.append(table(c_type(step), name, step.table))
        if step.width == 1:
            self._loop(count, f"{to}[i] = {name}[{source}[i]];")
        else:
            width = step.width
            self._loop(count, f"memcpy(&{to}[{width} * i], &{name}[{width} * {source}[i]], {width} * sizeof *{name});")

    def _place(self, field: Field) -> str:
        """A pointer to the bytes that the field's positions count from."""
        part = self.fmt.part_of(field)
        index = self.fmt.parts.index(part)
        name = f"{field.place}{index}"
        if name not in self._places:
            self._places.add(name)
            row = f"row * ({part.head_bytes + part.tail_bytes} + blocks * {part.block_bytes})"
            counter = "block" if field.place == "block" else "blocks"
            inside = "" if field.place == "head" else f" + {part.head_bytes} + {counter} * {part.block_bytes}"
            self.statements.append(f"const uint8_t *{name} = (const uint8_t *)parts[{index}] + {row}{inside};")
        return name

    def _read(self, field: Field, to: str) -> None:
        place, (loops, points) = self._place(field), field_loops(field)
        self.statements.append(f"{loops}{{ /* {field.name} */")
        for entry, byte, bit, position in points:
            if field.type == "trit":
                value = f"trit_at({place}{byte}, {bit}{position})"
            elif not bit and position % 8 + field.bits <= 8:
                value = f"({place}{byte})[{position // 8}] >> {position % 8} & {(1 << field.bits) - 1}"
            else:
                value = f"bits_at({place}{byte}, {bit}{position}, {field.bits})"
            self.statements.append(f"    {to}[{entry}] = {value};")
        self.statements.append("}")
