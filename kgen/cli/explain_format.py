"""`kgen explain FORMAT`."""

import textwrap
from collections.abc import Iterator

from kgen.cli.terminal import counted, print_table
from kgen.emitters.target import targets
from kgen.formats.form import Factor, NormalForm, Term
from kgen.formats.normal import normal_form
from kgen.spec.format import Format
from kgen.spec.format_arrays import stored_arrays
from kgen.spec.format_layout import BLOCKS, PLANE_RUN, Field
from kgen.spec.format_map import bit_map, span

_MOST_RUNS = 40
_MOST_LISTED = 16
_EXAMPLE_ROWS = 64
_EXAMPLE_BLOCKS = 8
_KINDS = {"affine": "evenly spaced", "int8_table": "a table of int8", "float_table": "a table of floats"}


def show(fmt: Format) -> None:
    form = normal_form(fmt)
    bits = sum(part.block_bits for part in fmt.parts)
    print(f"{fmt.name}: {fmt.bits_per_weight:g} bits per weight, {fmt.weights} weights in {bits / 8:g} bytes\n")
    print_table(("field", "type", "entries", "bits per weight"), [_field_row(fmt, field) for field in fmt.fields])
    _print_bit_map(fmt)
    _print_arrays(fmt)
    _print_normal_form(fmt, form)
    for name, describe in ((target.name, target.describe) for target in targets() if target.describe):
        print(f"\nStrategy on {name}:")
        for line in describe(form):
            print(textwrap.fill(line, 118, initial_indent="  ", subsequent_indent="    "))


def _field_row(fmt: Format, field: Field) -> tuple[object, ...]:
    if field.place != "block":
        return field.name, field.type, f"1 per {'tensor' if fmt.part_of(field).per_tensor else 'row'}", ""
    bits = 8 * len(set(field.positions // 8)) if field.type == "trit" else field.count * field.bits
    return field.name, field.type, field.count, f"{bits / fmt.weights:.4g}"


def _print_bit_map(fmt: Format) -> None:
    regions: dict[str, list[Field]] = {}
    for field in fmt.fields:
        place = {"block": "block", "head": "start of a row", "tail": "end of a row"}[field.place]
        regions.setdefault(place if field.part == BLOCKS else field.part, []).append(field)
    rows = [
        (region, span(run.first, run.size * run.repeats), f"{run.repeats} x {run.size}", ", ".join(run.contents()))
        for region, fields in regions.items()
        for run in bit_map(fields)
    ]
    print("\nBit map, low bit first. Each line repeats a unit of some bytes, and i counts the repeats:")
    print_table(("in", "bytes", "units", "each unit holds"), rows[:_MOST_RUNS])
    if len(rows) > _MOST_RUNS:
        print(f"... {len(rows)} lines in all")


def _print_arrays(fmt: Format) -> None:
    k = _EXAMPLE_BLOCKS * fmt.weights
    arrays = stored_arrays(fmt, fmt.zero_blocks(_EXAMPLE_ROWS, k))
    named = {f"w_{name}": array for name, array in arrays.items()} if isinstance(arrays, dict) else {"w": arrays}
    listing = ", ".join(f"{name} {array.dtype}{list(array.shape)}" for name, array in named.items())
    print(f"\nTensors for N={_EXAMPLE_ROWS}, K={k}: {listing}")
    for part in fmt.parts:
        if part.in_planes:
            print(f"  {part.name} is given as bit planes of {PLANE_RUN} entries; the bit map shows it regrouped")
        if part.less:
            print(f"  {part.name} is given less {part.less}{', with a borrow within each word' * part.borrows}")


def _print_normal_form(fmt: Format, form: NormalForm) -> None:
    offsets = "".join(f" {'-' if term.constant < 0 else '+'} {_product(term)}" for term in form.offsets)
    scale = _product(form.scale, "level[code]")
    print(f"\nValue: {fmt.value}")
    for name, definition in fmt.scope.lets.items():
        print(f"  {name} = {definition}")
    print(f"\nNormal form: w = {'-' * (form.scale.constant < 0)}{scale}{offsets}")
    levels = f"{form.levels[0]:g} to {form.levels[-1]:g}" if form.kind == "affine" else _listed(form.levels)
    print(f"  code: {counted(form.bits, 'bit')}; its levels are {_KINDS[form.kind]}: {levels}")
    for factor in form.factors:
        print(f"  {factor.name}: {', '.join(_facts(factor))}")


def _product(term: Term, *more: str) -> str:
    """Without its sign."""
    names = [*(factor.name for factor in term.factors if not factor.divides), *more]
    product = " * ".join(names if names and abs(term.constant) == 1 else [f"{abs(term.constant):g}", *names])
    return " / ".join([product, *(factor.name for factor in term.factors if factor.divides)])


def _facts(factor: Factor) -> Iterator[str]:
    if factor.float_type:
        yield factor.float_type
    elif factor.table is not None:
        yield f"one of {_listed(factor.table)}"
    else:
        yield f"an integer from {factor.low} to {factor.low + (1 << factor.bits) - 1}"
    yield f"shared by {counted(factor.span, 'weight')}" if factor.span else "shared by a whole row"


def _listed(values: tuple[float, ...]) -> str:
    distinct = sorted(set(values))
    if len(distinct) > _MOST_LISTED:
        return f"{len(distinct)} values from {distinct[0]:g} to {distinct[-1]:g}"
    return " ".join(f"{value:.4g}" for value in distinct)
