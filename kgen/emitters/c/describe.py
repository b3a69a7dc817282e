"""A format's strategy, in words."""

from kgen.emitters.c.isa import ISAS
from kgen.emitters.c.packing.formats import CHUNK, panel_layout
from kgen.emitters.c.strategy import Strategy, integer_strategy
from kgen.formats.form import NormalForm

_ALSO = {"avx512vnni": "avx512vnni and avxvnni", "avx2": "avx2 and avx512", "neon": "i8mm, neon and armv8"}


def describe(form: NormalForm) -> list[str]:
    """What the C kernels do with weights of this form, if int8 activations come in whole blocks of it."""
    layout = panel_layout(form, ISAS["portable"])
    bits = 8 * layout.super_block_bytes / (layout.lanes * layout.super_block)
    lines = [
        f"packed in super-blocks of {layout.super_block} columns, one channel to a lane, at {bits:g} bits a weight"
        + (f", as {layout.digits.places} base-{layout.digits.base} digits to a byte" if layout.digits else "")
        + ", as indices into codebooks" * bool(layout.codebooks)
        + "".join(f", and {factor.name} apart" for factor in layout.far_factors),
        "float activations: weights are decoded to float32, and multiplied in float32",
    ]
    block = form.weights * -(-CHUNK // form.weights)
    for name, label in _ALSO.items():
        strategy = integer_strategy(form, block, ISAS[name])
        if strategy is None:
            reason = "the levels are not bytes" if form.group % 4 == 0 else "a group is not a multiple of 4 weights"
            return [*lines, f"int8 activations: multiplied in float32, since {reason}"]
        lines.append(f"int8 activations on {label}: {'; '.join(_steps(strategy))}")
    return lines


def _steps(strategy: Strategy) -> list[str]:
    sums = strategy.sums
    steps = ["codes are looked up in a table of bytes"] if strategy.layout.form.kind == "int8_table" else []
    if strategy.zero:
        steps.append(f"{strategy.zero.name} is subtracted in the byte")
    if strategy.folded:
        steps.append(f"{' * '.join(factor.name for factor in strategy.folded)} is multiplied into the byte")
    if strategy.multiplied:
        steps.append(f"{' * '.join(factor.name for factor in strategy.multiplied)} is applied in integers")
    how = {
        "dot": "byte dot products",
        "pairs": f"byte pairs, which cannot saturate 16 bits in {4 * sums.products.run} weights,",
        "words": "16-bit products, as byte pairs could saturate,",
    }[sums.products.kind]
    steps.append(f"{how} are summed in integers over {sums.sub_block} weights")
    if sums.offset_span:
        kind = "16-bit integers" if sums.integer_offsets else "floats"
        steps.append(f"offsets meet sums of {sums.offset_span} activations as {kind}")
    return steps
