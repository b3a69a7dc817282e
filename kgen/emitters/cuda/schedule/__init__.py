"""Legal ways to run an op on a GPU, their cost, their launches and their workspace."""

from kgen.emitters.cuda.packing.weight_tiles import DEPTH, ROWS, weight_tile_layout
from kgen.formats.form import NormalForm

_DECODERS = {
    16: "codes become levels by one OR and one addition for each pair",
    4: "codes look their levels up in registers, with prmt",
    8: "codes look their levels up in a table in memory",
}


def describe(form: NormalForm) -> list[str]:
    """The strategy for a format, in words."""
    layout = weight_tile_layout(form)
    planes = " + ".join(str(plane.width) for plane in layout.planes)
    lines = [
        f"{8 * layout.size / (ROWS * DEPTH):.4g} bits a weight, in mma fragment order, in planes of {planes} bits",
        _DECODERS[layout.cell],
        f"tensor cores multiply levels, and each sum of {layout.sub_block} is scaled in float32",
    ]
    if layout.zero:
        lines.append("the zero point is subtracted while decoding")
    if layout.offsets:
        lines.append("offsets multiply sums of activations")
    if layout.group != layout.padded_group:
        lines.append(f"groups of {layout.group} are padded to {layout.padded_group}")
    return lines
