"""What a weight format means: its `value`, evaluated in float64 and rounded once."""

import numpy as np

from kgen.errors import SpecError, TensorError
from kgen.spec.expr import Binary, Call, Expr, Name, Number
from kgen.spec.format import Blocks, Format
from kgen.spec.format_bits import FLOAT_DTYPES, numbers_of, read_field, type_values, unsigned, write_field
from kgen.spec.format_columns import sort_columns
from kgen.spec.format_layout import FLOAT_BITS, SMALL_FLOATS, Field
from kgen.spec.format_value import ASSEMBLERS, spread

OPERATORS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide}
_WEIGHTS_AT_ONCE = 1 << 16
_RANDOM_WEIGHTS = 1 << 21  # past this many, random rows repeat
_USUAL_RMS = 0.1

Patterns = dict[str, np.ndarray]  # the bits of each field: [rows, blocks, entries], or [rows, 1, 1]


def dequantize(fmt: Format, blocks: Blocks) -> np.ndarray:
    """float32 [N, K]."""
    blocks, columns = sort_columns(fmt, blocks)
    n, k = fmt.shape(blocks)
    result = np.empty((n, len(columns.places) if columns else k), np.float32)
    step = max(1, _WEIGHTS_AT_ONCE // max(k, 1))
    for start in range(0, n if k else 0, step):
        rows = slice(start, start + step)
        patterns = {field.name: read_field(field, fmt.region(field, blocks, rows)) for field in fmt.fields}
        values = evaluate(fmt, patterns).reshape(-1, k)
        with np.errstate(over="ignore"):
            result[rows] = values.take(columns.places, axis=1) if columns else values
    return result


def written_blocks(fmt: Format, patterns: Patterns, n: int, k: int) -> Blocks:
    """A field that is left out is 0."""
    blocks = fmt.zero_blocks(n, k)
    for field in fmt.fields if n and k else ():
        if field.name in patterns:
            write_field(field, fmt.region(field, blocks), patterns[field.name])
    return blocks


def evaluate(fmt: Format, patterns: Patterns, part: Expr | None = None) -> np.ndarray:
    """float64 [rows, blocks, weights]; or the entries of a `part` of the value."""
    scope = fmt.scope

    def value(expr: Expr) -> np.ndarray:
        expr = scope.resolve(expr)
        if codebook := scope.codebook(expr):
            found = codebook[0][value(codebook[1]).astype(np.intp)]
            return found.reshape(*found.shape[:2], -1)
        match expr:
            case Number(number):
                return np.full((1, 1, 1), number)
            case Name(name):
                field = scope.fields[name]
                numbers = numbers_of(field.type, patterns[name])
                is_code = field.type == "e5m2" and field.count == fmt.weights > 1  # no level stands for infinity
                return np.where(np.isinf(numbers), np.nan, numbers) if is_code else numbers
            case Binary(operator, left, right):
                entries = scope.entries(expr)
                return OPERATORS[operator](spread(value(left), entries), spread(value(right), entries))
            case Call("concat", arguments):
                return np.concatenate([value(argument) for argument in arguments], axis=-1)
            case Call("wrap", (argument, Number(bits))):
                return value(argument) % 2**bits
        assert isinstance(expr, Call) and expr.function in ASSEMBLERS
        fragments = [scope.fields[str(argument)] for argument in expr.arguments]
        return numbers_of(
            expr.function, assemble(fragments, [patterns[p.name] for p in fragments], scope.entries(expr))
        )

    try:
        with np.errstate(all="ignore"):
            return value(part or fmt.value)
    except SpecError as error:
        raise fmt.value_error(error, type(error)) from None


def assemble(fragments: list[Field], patterns: list[np.ndarray], entries: int) -> np.ndarray:
    """`entries` words a block, each made of an equal share of every fragment's entries, low bits first."""
    words, shift = np.zeros((*patterns[0].shape[:2], entries), np.uint32), 0
    for fragment, bits in zip(fragments, patterns, strict=True):
        share = fragment.count // entries
        for entry in range(share):
            words |= bits[..., entry::share].astype(np.uint32) << shift
            shift += fragment.bits
    return words.astype(unsigned(shift))


def disassemble(fragments: list[Field], words: np.ndarray) -> Patterns:
    """The inverse of `assemble`."""
    patterns, shift = {}, 0
    for fragment in fragments:
        share = fragment.count // words.shape[-1]
        shifts = (shift + fragment.bits * np.arange(share)).astype(np.uint32)
        patterns[fragment.name] = (words[..., None] >> shifts & (1 << fragment.bits) - 1).reshape(*words.shape[:2], -1)
        shift += share * fragment.bits
    return patterns


def nearest_patterns(kind: str, values: np.ndarray) -> np.ndarray:
    """The bits of the finite numbers of a float type that are nearest to `values`."""
    if kind in ASSEMBLERS:
        limit = 65504.0 if kind == "f16" else 3.38e38
        return np.clip(values, -limit, limit).astype(FLOAT_DTYPES[kind]).view(unsigned(FLOAT_BITS[kind]))
    known, first = np.unique(type_values(kind), return_index=True)
    usable = np.abs(known) < 2.0**128  # which NaN is not
    known, first = known[usable], first[usable]
    return first[np.searchsorted((known[1:] + known[:-1]) / 2, values)].astype(np.uint8)


def random_blocks(fmt: Format, n: int, k: int, rng: np.random.Generator) -> Blocks:
    """Valid blocks with every code and sub-scale drawn evenly, and floats that give weights of ordinary size."""
    if k % fmt.weights:
        raise TensorError(f"K = {k} is not whole blocks of {fmt.name}, which have {fmt.weights} weights")
    if not n or not k:
        return fmt.zero_blocks(n, k)
    drawn = min(n, max(_RANDOM_WEIGHTS // k, 16) | 1)  # odd, so that the repeats do not line up with a tile
    sample = _draw(fmt, 4, max(1, 1024 // fmt.weights), 0, np.random.default_rng(0))
    # Floats multiply each other in some formats, so the size that suits them all is searched for.
    exponent = min(range(-20, 1), key=lambda trial: _oddness(fmt, sample, trial))
    patterns = _draw(fmt, drawn, k // fmt.weights, exponent, rng)
    blocks = written_blocks(fmt, patterns, drawn, k)
    for part in fmt.parts:
        if part.per_tensor:
            blocks[part.key][1:] = blocks[part.key][0]
    return blocks if drawn == n else {key: rows[np.arange(n) % drawn] for key, rows in blocks.items()}


def _oddness(fmt: Format, codes: Patterns, exponent: int) -> float:
    rows, count, _ = codes[next(field.name for field in fmt.fields if field.place == "block")].shape
    values = evaluate(fmt, codes | _draw_floats(fmt, rows, count, exponent, np.random.default_rng(0)))
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(abs(np.log(np.sqrt(np.mean(values**2)) / _USUAL_RMS)), nan=np.inf))


def _shape(field: Field, rows: int, count: int) -> tuple[int, int, int]:
    return rows, count if field.place == "block" else 1, field.count


def _draw(fmt: Format, rows: int, count: int, exponent: int, rng: np.random.Generator) -> Patterns:
    patterns = {}
    for field in fmt.fields:
        choices = 3 if field.type == "trit" else 1 << field.bits
        bits = rng.integers(0, choices, _shape(field, rows, count), unsigned(field.bits))
        patterns[field.name] = bits
        if field.is_float and field.bits == 8:
            patterns[field.name] = np.where(np.isfinite(type_values(field.type))[bits], bits, 0)
    return patterns | _draw_floats(fmt, rows, count, exponent, rng)


def _draw_floats(fmt: Format, rows: int, count: int, exponent: int, rng: np.random.Generator) -> Patterns:
    def draw(kind: str, shape: tuple[int, int, int], divides: bool = False) -> np.ndarray:
        floor = {"e4m3": -8, "ue4m3": -8, "e5m2": -14}.get(kind, -127)  # below it, FP8 has too few values to vary
        values = 2.0 ** (max(exponent, floor) * (-1 if divides else 1) + rng.uniform(-1, 1, shape))
        return nearest_patterns(kind, values if kind[0] == "u" else values * rng.choice([-1, 1], shape))

    patterns = {}
    for field in fmt.fields:
        if field.is_float and field.type not in SMALL_FLOATS and field.count < fmt.weights:
            patterns[field.name] = draw(field.type, _shape(field, rows, count), field.name in fmt.scope.divisors)
    for call in fmt.scope.assembled:
        fragments = [fmt.scope.fields[str(argument)] for argument in call.arguments]
        patterns |= disassemble(fragments, draw(call.function, (rows, count, fmt.scope.entries(call))))
    return patterns
