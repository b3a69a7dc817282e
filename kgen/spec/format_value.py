"""The `tables`, `let` and `value` of a format, and the rules that they must keep."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache

import numpy as np

from kgen.errors import SpecError
from kgen.spec.document import brief, suggest
from kgen.spec.expr import Binary, Call, Expr, Lookup, Name, Number, children
from kgen.spec.format_bits import type_values
from kgen.spec.format_layout import FLOAT_BITS, Field

MAX_NODES = 500  # of `value`, with every `let` written out
MAX_DEPTH = 100
ASSEMBLERS = ("f32", "f16", "bf16")
FUNCTIONS = ("concat", "wrap", "digits", "even_signs", *ASSEMBLERS)
_MOST_ROWS = 1 << 16


class MissingCodebookError(SpecError):
    """A format whose codebook is in a package that is not installed."""


@dataclass(frozen=True)
class Table:
    """A codebook. Each row is `width` consecutive entries of the lookup's result."""

    name: str
    rows: int
    width: int
    listed: tuple[float, ...] = ()
    gguf_type: str | None = None  # fetched on first use, so that naming the format does not need the package

    @property
    def values(self) -> np.ndarray:
        """float64 [rows, width]."""
        values = _gguf_grid(self.gguf_type) if self.gguf_type else np.array(self.listed).reshape(-1, self.width)
        if values.shape != (self.rows, self.width):
            raise SpecError(f"the codebook of {self.gguf_type} has shape {list(values.shape)}. Correct `shape`")
        return values


@cache
def _gguf_grid(type_name: str) -> np.ndarray:
    try:
        from gguf import quants
    except ImportError:
        raise MissingCodebookError(
            f"the codebook of {type_name} comes from the gguf package. Install it: pip install 'kgen[gguf]'"
        ) from None
    known = {name: kind for name, kind in vars(quants).items() if getattr(kind, "grid_hex", None)}
    if type_name not in known:
        raise SpecError(f"the gguf package has no codebook called {brief(type_name)}. {suggest(type_name, known)}")
    known[type_name].init_grid()
    return known[type_name].grid[0, 0].astype(np.float64)


@dataclass(frozen=True)
class _Facts:
    entries: int  # for each block; 0 for what a whole row shares
    low: float
    high: float
    whole: bool
    nodes: int = 1
    depth: int = 1


class Scope:
    """The names that expressions can use."""

    def __init__(self, weights: int, fields: tuple[Field, ...], tables: Mapping[str, Table]) -> None:
        self.weights = weights
        self.fields = {field.name: field for field in fields}
        self.tables = dict(tables)
        self.lets: dict[str, Expr] = {}
        self._known: dict[Expr, _Facts] = {}

    @property
    def assembled(self) -> list[Call]:
        """The floats that are put together from bit fields."""
        return [expr for expr in self._known if isinstance(expr, Call) and expr.function in ASSEMBLERS]

    @property
    def divisors(self) -> set[str]:
        """The fields that something is divided by."""
        return {str(self.resolve(e.right)) for e in self._known if isinstance(e, Binary) and e.operator == "/"}

    def define(self, name: str, expr: Expr) -> None:
        if name in self.fields or name in self.tables:
            raise SpecError(f"{name!r} already names a field or a table. Rename one")
        self._facts(expr)
        self.lets[name] = expr

    def check_value(self, expr: Expr) -> None:
        entries = self.entries(expr)
        if entries != self.weights:
            self._check_covers(expr)
            raise SpecError(
                f"`{expr}` has {max(entries, 1)} entries for a block of {self.weights} weights. "
                f"It needs codes: an array of {self.weights} entries, such as `q: u4[{self.weights}]`"
            )

    def entries(self, expr: Expr) -> int:
        """How many values an expression has in a block; 0 if it has one for the whole row."""
        return self._facts(expr).entries

    def resolve(self, expr: Expr) -> Expr:
        """What a `let` name stands for; anything else as it is."""
        while isinstance(expr, Name) and expr.name in self.lets:
            expr = self.lets[expr.name]
        return expr

    def codebook(self, expr: Expr) -> tuple[np.ndarray, Expr] | None:
        """For a lookup, or a function that is one: its table [rows, width] and its index."""
        match expr:
            case Lookup(table, index):
                return self.tables[table].values, index
            case Call("digits", (index, Number(base), Number(count))):
                rows = np.arange(int(self._facts(index).high) + 1)
                return rows[:, None] // base ** np.arange(count) % base, index
            case Call("even_signs", (index,)):
                bits = int(self._facts(index).high).bit_length()
                flips = np.arange(1 << bits)[:, None] >> np.arange(bits) & 1
                return 1.0 - 2 * np.hstack([flips, flips.sum(axis=1, keepdims=True) & 1]), index
        return None

    def _check_covers(self, expr: Expr) -> None:
        entries = self.entries(expr)
        if entries and self.weights % entries:
            raise SpecError(f"`{expr}` has {entries} entries, which do not cover {self.weights} weights evenly")

    def _facts(self, expr: Expr) -> _Facts:
        if expr not in self._known:
            if isinstance(expr, Name) and expr.name in self.lets:
                return self._facts(self.resolve(expr))
            below = [self._facts(child) for child in children(expr)]
            own = self._derive(expr, below)
            nodes, depth = 1 + sum(f.nodes for f in below), 1 + max((f.depth for f in below), default=0)
            if nodes > MAX_NODES or depth > MAX_DEPTH:
                raise SpecError(f"with `let` written out, an expression may have {MAX_NODES} parts, {MAX_DEPTH} deep")
            if own.entries > self.weights:
                raise SpecError(f"`{expr}` has {own.entries} entries, more than the block's {self.weights} weights")
            self._known[expr] = _Facts(own.entries, own.low, own.high, own.whole, nodes, depth)
        return self._known[expr]

    def _derive(self, expr: Expr, below: list[_Facts]) -> _Facts:
        match expr:
            case Number(value):
                return _Facts(0, value, value, value.is_integer())
            case Name(name):
                return self._field_facts(name)
            case Binary(operator, left, right):
                a, b = below
                if operator == "/":
                    self._check_divisor(expr, self.resolve(right))
                    return _Facts(a.entries, -math.inf, math.inf, False)
                if a.entries and b.entries and a.entries != b.entries:
                    self._check_covers(left)
                    self._check_covers(right)
                ends = {
                    "+": [a.low + b.low, a.high + b.high],
                    "-": [a.low - b.high, a.high - b.low],
                    "*": [x * y if x and y else 0.0 for x in (a.low, a.high) for y in (b.low, b.high)],
                }[operator]
                return _Facts(common_entries(a.entries, b.entries), min(ends), max(ends), a.whole and b.whole)
            case Lookup(name, _):
                if name not in self.tables:
                    raise SpecError(
                        f"unknown table {name!r}. {suggest(name, self.tables) if self.tables else 'Add it'}"
                    )
                table = self.tables[name]
                entries = _looked_up(expr, below[0], table.rows, table.width)
                if table.gguf_type:
                    return _Facts(entries, -math.inf, math.inf, False)
                return _Facts(entries, min(table.listed), max(table.listed), all(v % 1 == 0 for v in table.listed))
        return self._call_facts(expr, below)

    def _check_divisor(self, expr: Expr, divisor: Expr) -> None:
        field = self.fields.get(divisor.name) if isinstance(divisor, Name) else None
        if not field or field.place == "block" or field.type not in ASSEMBLERS:
            raise SpecError(
                f"`{expr}` divides by what is not an f32, f16 or bf16 stored per tensor or per row. Multiply instead"
            )

    def _field_facts(self, name: str) -> _Facts:
        if name in self.tables:
            raise SpecError(f"{name!r} is a table. Write {name}[index]")
        if name not in self.fields:
            raise SpecError(f"unknown name {brief(name)}. {suggest(name, [*self.fields, *self.lets])}")
        field = self.fields[name]
        entries = field.count if field.place == "block" else 0
        if field.is_float:
            return _Facts(entries, -math.inf, math.inf, False)
        values = type_values(field.type)
        return _Facts(entries, float(values.min()), float(values.max()), True)

    def _call_facts(self, call: Call, below: list[_Facts]) -> _Facts:
        match call.function, call.arguments:
            case "concat", (_, *_):
                if not all(f.entries for f in below):
                    raise SpecError(f"`{call}` joins arrays of a block, not numbers or fields stored per row")
                low, high = min(f.low for f in below), max(f.high for f in below)
                return _Facts(sum(f.entries for f in below), low, high, all(f.whole for f in below))
            case "wrap", (_, Number(bits)) if bits in range(1, 17) and below[0].whole:
                return _Facts(below[0].entries, 0, 2**bits - 1, True)
            case "digits", (_, Number(base), Number(count)) if base in range(2, 257) and count in range(1, 17):
                return _Facts(_looked_up(call, below[0], _MOST_ROWS, int(count)), 0, base - 1, True)
            case "even_signs", (_,):
                width = int(min(max(below[0].high, 0), _MOST_ROWS)).bit_length() + 1
                return _Facts(_looked_up(call, below[0], _MOST_ROWS, width), -1, 1, True)
            case function, (_, *_) if function in ASSEMBLERS:
                return _Facts(self._assembled_entries(call), -math.inf, math.inf, False)
        if call.function not in FUNCTIONS:
            raise SpecError(f"unknown function {brief(call.function)}. {suggest(call.function, FUNCTIONS)}")
        raise SpecError(
            f"`{call}` has the wrong arguments. Write concat(a, b...), wrap(integer, bits), "
            "digits(integer, base, count), even_signs(integer) or f16(field...)"
        )

    def _assembled_entries(self, call: Call) -> int:
        fields = [self.fields.get(a.name) if isinstance(a, Name) else None for a in call.arguments]
        fragments = [f for f in fields if f and f.place == "block" and f.type[0] == "u" and not f.is_float]
        if len(fragments) < len(fields):
            raise SpecError(f"`{call}` takes the names of unsigned integer fields of a block")
        bits = sum(field.bits * field.count for field in fragments)
        entries, rest = divmod(bits, FLOAT_BITS[call.function])
        if rest or any(field.count % entries for field in fragments):
            raise SpecError(f"`{call}` has {bits} bits, which do not make whole {call.function} numbers")
        return entries


def common_entries(a: int, b: int) -> int:
    return math.lcm(a, b) if a and b else a or b


def spread(array: np.ndarray, entries: int) -> np.ndarray:
    """An array [rows, blocks, n] in a shape that broadcasts to `entries` a block."""
    return array if array.shape[-1] in (1, entries) else np.repeat(array, entries // array.shape[-1], axis=-1)


def _looked_up(expr: Expr, index: _Facts, rows: int, width: int) -> int:
    if not index.whole:
        raise SpecError(f"the index in `{expr}` is not always a whole number")
    if index.low < 0 or index.high >= rows:
        raise SpecError(f"the index in `{expr}` runs from {index.low:g} to {index.high:g}, and must be 0 to {rows - 1}")
    if width > 1 and not index.entries:
        raise SpecError(f"`{expr}` gives vectors, so its index must be a field of the block")
    return index.entries * width
