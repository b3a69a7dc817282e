"""What each axis of a nest is for, which follows from the layouts."""

from dataclasses import dataclass, replace
from functools import lru_cache

from kgen.ir.op import REST, Op, Tensor

Layout = tuple[str, ...]


@dataclass(frozen=True)
class Roles:
    n: str | None = None  # the output's channels, in a product or a pool
    m: str | None = None  # a contraction's rows
    summed: Layout = ()  # in the order of x; a convolution's input channels
    images: str | None = None  # as the output names it, like `spatial`
    spatial: Layout = ()
    taps: Layout = ()


@lru_cache(maxsize=4096)
def roles(op: Op) -> Roles:
    """Of several axes that only one operand of a contraction has, the last is m or n, and the others are batches."""
    x, y = op.x.layout, op.output.layout
    if op.kind in ("map", "reduce"):
        return Roles(summed=op.over)
    if op.kind == "pool":
        images, channels = (axis for axis in y if axis not in op.over)
        return Roles(n=channels, images=images, spatial=op.over)
    w = op.w.layout
    summed = tuple(axis for axis in x if axis in w and axis not in y)
    n = next((axis for axis in reversed(y) if axis in w and axis not in x and axis != REST), None)
    if op.kind == "contraction":
        m = next((axis for axis in reversed(y) if axis in x and axis not in w and axis != REST), None)
        return Roles(n, m, summed)
    images, *spatial = (axis for axis in y if axis != n)
    return Roles(n, None, summed, images, tuple(spatial), tuple(axis for axis in w if axis not in (n, *summed)))


def axis_names(op: Op) -> Layout:
    return tuple(dict.fromkeys(axis for tensor in (*op.inputs, op.output) for axis in tensor.layout))


@lru_cache(maxsize=4096)
def as_matmul(op: Op) -> Op:
    """The matmul that one batch or group of a product is: the same slots, with layouts in M, N and K.

    A slot of layout [N] is the same for every row of that batch or group, and one of [M] for every column.
    """
    n = roles(op).n

    def reduced(layout: Layout) -> Layout:
        return () if not layout else ("N",) if layout == (n,) else ("M", "N") if n in layout else ("M",)

    def flat(tensor: Tensor, layout: Layout, axis: str | None = None) -> Tensor:
        grid = tensor.grid
        if grid and grid.axes:
            grid = replace(grid, axis=axis or reduced(grid.axes)[0], axes=())
        return replace(tensor, layout=layout, grid=grid)

    operands = flat(op.x, ("M", "K"), "M"), flat(op.w, ("N", "K"), "N")
    extras = (flat(tensor, reduced(tensor.layout)) for tensor in op.extras)
    return replace(op, kind="matmul", inputs=(*operands, *extras), output=flat(op.output, ("M", "N")))
