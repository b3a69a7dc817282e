"""C that turns codes into the digits of bytes, and back."""

import itertools
from typing import NamedTuple

from kgen.emitters.c.isa import Isa
from kgen.emitters.c.packing.formats import Digits
from kgen.emitters.literals import table

_TABLE_BYTES = 16  # that `look_up_bytes` reads


class Carry(NamedTuple):
    """One multiplication of the bytes, and the codes of the digits that it carries out of them."""

    times: int
    codes: dict[int, str]  # by place, from `carried`


class Carries(NamedTuple):
    tables: list[str]
    steps: list[Carry]


def carries(digits: Digits, isa: Isa) -> Carries:
    """Where lookups are cheap, two digits are carried out at once, and tables part them."""
    base, codes = digits.base, digits.codes
    together = 2 if isa.has_byte_table and base**2 <= _TABLE_BYTES else 1
    tables: dict[str, str] = {}

    def code(unit: int, times: int) -> str:
        if times == base and codes[-1] - codes[0] == base - 1:
            return f"carried + 0x{codes[0] * 0x01010101:08X}" if codes[0] else "carried"
        name = "last_digit_codes" if unit == 1 else "first_digit_codes"
        tables[name] = table("uint8_t", name, (codes[number // unit % base] for number in range(_TABLE_BYTES)))
        return f"look_up_bytes({name}, carried)"

    steps = []
    for first in range(0, digits.places, together):
        places = range(first, min(first + together, digits.places))
        times = base ** len(places)
        steps.append(Carry(times, {place: code(base ** (places[-1] - place), times) for place in places}))
    return Carries(list(tables.values()), steps)


def digit_of(digits: Digits, code: str) -> str:
    """By comparisons, of which a compiler makes vector code. Any byte gives a digit."""
    return " + ".join(f"({code} > {lower})" for lower, _ in itertools.pairwise(digits.codes))
