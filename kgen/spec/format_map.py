"""The bit map of a format: which entry each bit holds, with repeats folded."""

from dataclasses import dataclass
from typing import NamedTuple

from kgen.spec.format_layout import Field


class _Fragment(NamedTuple):
    """Consecutive entries of a field that lie side by side."""

    field: Field
    start: int  # in bits from the start of its unit; for trits, in digits
    entries: int


@dataclass
class BitRun:
    """`repeats` units of `size` bytes, from byte `first`. No entry crosses from one unit into the next."""

    first: int
    size: int
    fragments: list[_Fragment]
    entries: list[int]  # the first of each fragment, in the first unit
    steps: list[int]  # from one unit to the next
    repeats: int = 1

    def contents(self) -> list[str]:
        """Such as "bits 4-7: q[32 + i]", where i counts the units."""
        return [self._fragment(*fragment) for fragment in zip(self.fragments, self.entries, self.steps, strict=True)]

    def _fragment(self, fragment: _Fragment, entry: int, step: int) -> str:
        field, is_trit = fragment.field, fragment.field.type == "trit"
        length = fragment.entries * (1 if is_trit else field.bits)
        place = f"{'digit' if is_trit else 'bit'}{'s' * (length > 1)} {span(fragment.start, length)}"
        stride = "" if self.repeats == 1 else "i" if step == 1 else f"{step}i"
        first, last = (
            " + ".join(filter(None, (stride, str(e) if e else ""))) or "0"
            for e in (entry, entry + fragment.entries - 1)
        )
        index = "" if field.count == 1 else f"[{first}]" if fragment.entries == 1 else f"[{first} .. {last}]"
        return f"{place}: {field.name}{index}"


def span(first: int, length: int) -> str:
    return str(first) if length == 1 else f"{first}-{first + length - 1}"


def bit_map(fields: list[Field]) -> list[BitRun]:
    """Of fields that share a block, or a row's head or tail."""
    runs: list[BitRun] = []
    for unit in _units(fields):
        if runs and runs[-1].fragments == unit.fragments:
            run = runs[-1]
            distances = [new - old for new, old in zip(unit.entries, run.entries, strict=True)]
            if run.repeats == 1 or distances == [step * run.repeats for step in run.steps]:
                run.steps, run.repeats = [distance // run.repeats for distance in distances], run.repeats + 1
                continue
        runs.append(unit)
    return runs


def _units(fields: list[Field]) -> list[BitRun]:
    placed = [(position, entry, field) for field in fields for entry, position in enumerate(field.positions.tolist())]
    units: list[BitRun] = []
    for position, entry, field in sorted(placed, key=lambda item: item[0]):
        if not units or position // 8 >= units[-1].first + units[-1].size:
            units.append(BitRun(position // 8, 0, [], [], []))
        unit = units[-1]
        unit.size = (position + (1 if field.type == "trit" else field.bits) + 7) // 8 - unit.first
        if (
            unit.fragments
            and unit.fragments[-1].field is field
            and unit.entries[-1] + unit.fragments[-1].entries == entry
        ):
            unit.fragments[-1] = _Fragment(field, unit.fragments[-1].start, unit.fragments[-1].entries + 1)
        else:
            unit.fragments.append(_Fragment(field, position - 8 * unit.first, 1))
            unit.entries.append(entry)
            unit.steps.append(0)
    return units
