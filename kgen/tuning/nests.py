"""The shapes of a nest as users write them: sizes by the spec's own axis names, and attributes."""

import re
from typing import Any, NamedTuple

from kgen.errors import KgenError
from kgen.ir.attributes import attribute_names
from kgen.ir.axes import axis_names, roles
from kgen.ir.op import REST, Op
from kgen.ir.shapes import MAX_SIZE
from kgen.spec.document import suggest

BATCH = "BATCH"  # stands for `...`

_SIDES = {1: 1024, 2: 56, 3: 16}  # by the number of spatial axes


class NestShape(NamedTuple):
    sizes: tuple[tuple[str, int], ...]
    attributes: tuple[tuple[str, Any], ...] = ()

    @property
    def axis_sizes(self) -> dict[str, Any]:
        """As `sample_nest` takes them."""
        return {axis: (size,) if axis == REST else size for axis, size in self.sizes}

    def __str__(self) -> str:
        return ",".join(f"{BATCH if key == REST else key}={value}" for key, value in (*self.sizes, *self.attributes))


def usual_shape(op: Op) -> NestShape:
    """That of a layer in the middle of a ResNet, or of a small transformer."""
    role, sizes = roles(op), dict.fromkeys(axis_names(op), 8)
    if role.spatial:
        sizes |= dict.fromkeys(sizes, 64) | dict.fromkeys(role.spatial, _SIDES[len(role.spatial)])
        sizes |= dict.fromkeys(role.taps, 3) | {role.images or "": 1}
        sliding = (("window", 3), ("stride", 2)) if op.kind == "pool" else ()
        return NestShape(tuple(sizes.items()), (*sliding, ("padding", 1)))
    wide = [role.m, role.n] if op.is_gemm else list(op.output.layout[-2:] if op.kind == "map" else op.x.layout[-2:])
    sizes |= {axis: 256 for axis in (*wide, *(role.summed[-1:] if op.is_gemm else ())) if axis}
    if len(sizes) == 1:
        sizes = dict.fromkeys(sizes, 2**18)
    return NestShape(tuple(sizes.items()))


def parse_nest_shape(op: Op, text: str) -> NestShape:
    """From "H=56,W=56,C=64,stride=2". What is left out is usual. M, N and K may be meant for other ops of a command."""
    usual = usual_shape(op)
    sizes, attributes, seen = dict(usual.sizes), dict(usual.attributes), set()
    axes = {BATCH if axis == REST else axis: axis for axis in sizes}
    for word in re.findall(r"[^,\s]+", re.sub(r"\s*=\s*", "=", text)) or [""]:
        item = re.fullmatch(r"(\w+)=(-?[0-9]{1,10}|[a-z_]+)", word)
        if not item or item[1] in seen:
            raise KgenError(f"cannot read the shape {text!r}. Give each of {op.name}'s sizes once, as in {usual}")
        key, value = item[1], item[2] if item[2][-1].isalpha() else int(item[2])
        seen.add(key)
        if axis := axes.get(key) or axes.get(key.upper()):
            if not (isinstance(value, int) and 0 < value <= MAX_SIZE):
                raise KgenError(f"in the shape {text!r}, {key} must be from 1 to {MAX_SIZE}")
            sizes[axis] = value
        elif key.lower() in attribute_names(op):
            attributes[key.lower()] = value
        elif key.upper() not in ("M", "N", "K"):
            raise KgenError(
                f"{op.name} has no axis or attribute {key!r}. {suggest(key, [*axes, *attribute_names(op)])}"
            )
    return NestShape(tuple(sizes.items()), tuple(attributes.items()))
