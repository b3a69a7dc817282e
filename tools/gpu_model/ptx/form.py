"""What an opcode with its modifiers means, apart from its operands."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..codes import ROUNDINGS, TYPES, Flag, Space
from ..errors import UnsupportedPtx

_SPACES = {
    **dict.fromkeys(("global", "const", "param", "param::entry"), Space.GLOBAL),
    **dict.fromkeys(("shared", "shared::cta"), Space.SHARED),
    "shared::cluster": Space.CLUSTER,
    "local": Space.LOCAL,
}
_TYPE_NAMES = {
    **{name: name for name in TYPES},
    **{f"b{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"{name}x2": name for name in ("f32", "f16", "bf16", "e4m3", "e5m2", "s16", "u16")},
}
# The model's memory is sequentially consistent and has no caches, so these change nothing.
_ORDERING = {"weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "sc", "cta", "cluster", "gpu", "gl", "sys"}
_CACHING = {"nc", "ca", "cg", "cs", "lu", "cv", "wb", "wt"}


class Members(Enum):
    """The lanes that must execute an instruction together."""

    NONE = auto()
    WARP = auto()
    LAST_OPERAND = auto()


@dataclass(frozen=True)
class Form:
    op: str
    type: str = "u32"
    source_type: str = "u32"
    mode: int = 0
    space: int = Space.GENERIC
    flags: int = 0
    has_result: bool = True
    members: Members = Members.NONE
    vector: int = 0


class Modifiers:
    """The dotted words of an opcode. Each must be taken, or the opcode is refused."""

    def __init__(self, opcode: str) -> None:
        self.name, *self.left = opcode.split(".")
        self.flags = Flag(0)

    def take(self, *choices: str) -> str:
        """Removes and returns the first word that is among the choices, or ""."""
        word = next((word for word in self.left if word in choices), "")
        if word:
            self.left.remove(word)
        return word

    def need(self, *choices: str) -> str:
        if word := self.take(*choices):
            return word
        raise UnsupportedPtx(f"the model knows only the forms with .{' or .'.join(choices)}")

    def index(self, choices: Sequence[str]) -> int:
        return choices.index(self.need(*choices))

    def drop(self, words: Collection[str]) -> None:
        self.left = [word for word in self.left if word not in words]

    def drop_hints(self) -> None:
        self.flag_as("L2::cache_hint", Flag.CACHE_HINT)
        self.drop(_ORDERING | _CACHING | {word for word in self.left if word.startswith(("L1::", "L2::"))})

    def flag(self, *words: str) -> None:
        for word in words:
            self.flag_as(word, Flag[word.upper()])

    def flag_as(self, word: str, flag: Flag) -> None:
        if self.take(word):
            self.flags |= flag

    def type(self) -> str:
        word = self.take(*_TYPE_NAMES)
        if not word:
            raise UnsupportedPtx("its type is not modelled")
        if word.endswith("x2"):
            self.flags |= Flag.PACKED
        return _TYPE_NAMES[word]

    def space(self) -> Space:
        return _SPACES.get(self.take(*_SPACES), Space.GENERIC)

    def rounding(self) -> int:
        return ROUNDINGS.index(self.take(*ROUNDINGS) or "rn")

    def vector(self) -> int:
        return int(self.take("v2", "v4", "v8")[1:] or 1)
