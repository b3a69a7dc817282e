"""What the schedule knows of each instruction set. How its operations are spelled is the emitter's business."""

from dataclasses import dataclass
from typing import NamedTuple


class RegisterTile(NamedTuple):
    """The sums that a kernel keeps in registers."""

    rows: int
    panels: int


@dataclass(frozen=True)
class Isa:
    name: str
    lanes: int  # of 32 bits
    registers: int
    has_dot: bool  # four byte products are added to a lane exactly; otherwise pairs are, in 16 bits that saturate
    signed_dot: bool  # both operands of that are signed; otherwise one is unsigned
    has_word_dot: bool  # two 16-bit products are added to a lane
    table_floats: int  # a table of this many floats is read by one instruction
    products: int  # byte products that a core does in a nanosecond, roughly

    @property
    def vector_bytes(self) -> int:
        return 4 * self.lanes

    @property
    def has_byte_table(self) -> bool:
        """A table of 16 bytes is read by one instruction."""
        return self.name != "portable"

    @property
    def integer_tiles(self) -> tuple[RegisterTile, ...]:
        """Widest first. The others are for layers with few channels."""
        if self.registers < 32:
            return RegisterTile(4, 2), RegisterTile(8, 1)
        return (
            (RegisterTile(6, 4), RegisterTile(12, 2), RegisterTile(12, 1))
            if self.has_dot
            else (RegisterTile(5, 4), RegisterTile(10, 2), RegisterTile(12, 1))
        )

    @property
    def block_tile(self) -> RegisterTile:
        """Each of its sums takes two registers, an integer and a float; with few registers the float is in memory."""
        return RegisterTile(6, 2) if self.registers == 32 else RegisterTile(4, 2)

    @property
    def float_tile(self) -> RegisterTile:
        return RegisterTile(12, 2) if self.registers == 32 else RegisterTile(6, 2)


# fmt: off
ISAS = {isa.name: isa for isa in (
    #   name          lanes registers dot    signed words  table products
    Isa("avx512vnni", 16,   32,       True,  False, True,  16,   300),
    Isa("avx512",     16,   32,       False, False, True,  16,   120),
    Isa("avx2",       8,    16,       False, False, True,  8,    80),
    Isa("neon",       4,    32,       True,  True,  False, 0,    80),
    Isa("portable",   4,    16,       True,  False, False, 0,    10),
)}
# fmt: on
