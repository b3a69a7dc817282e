"""What an op becomes on Gaudi2: its kernels, what each may touch, and the graphs that join them."""

from kgen.emitters.tpc.packing import TABLE_BYTES, TpcPacking
from kgen.emitters.tpc.schedule.arithmetic import arithmetic
from kgen.emitters.tpc.schedule.routes import ANY_ROWS, FEW_ROWS, routes
from kgen.formats.form import NormalForm
from kgen.ir.op import Op


def describe(form: NormalForm) -> list[str]:
    """How a format is decoded, in sentences."""
    packing = TpcPacking("channels", form)
    planes = " + ".join(str(plane.bits) for plane in packing.planes)
    bits = form.bits + packing.block_bits / form.weights
    shuffles = -(-len(form.levels) * (1 if form.kind == "int8_table" else 4) // TABLE_BYTES)
    lookup = f"looked up by {shuffles} shuffle{'s' * (shuffles > 1)}"
    levels = {
        "affine": "widened from bytes, 256 at a time",
        "int8_table": f"{lookup} for each 256, and widened from bytes",
        "float_table": f"{lookup} for each 64",
    }
    return [
        f"Packed in panels of {packing.channels} channels, with codes in planes of {planes}: {bits:g} bits per weight.",
        f"Levels are {levels[form.kind]}. A weight is {arithmetic(form)}.",
        f"Up to {FEW_ROWS} rows, one TPC kernel decodes and multiplies. Past that it decodes for the matrix engine.",
    ]


def describe_routes(op: Op) -> list[str]:
    """Each graph that runs the op, for one type of x, and when it is taken."""
    lines, least = [], 1
    for route in routes(op):
        most = route.most_rows
        rows = (
            "M = 1" if most == 1 else f"M <= {most}" if most < ANY_ROWS else f"M >= {least}" if least > 1 else "any M"
        )
        nodes = (node.kernel.guid if node.kernel else "gemm" for node in route.nodes)
        lines.append(f"{route.name} ({rows}): {', then '.join(nodes)}")
        least = most + 1
    return lines
