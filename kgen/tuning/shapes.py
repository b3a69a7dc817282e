"""Shapes as users write them, and the ones that stand in when they name none."""

import re
from collections.abc import Iterable

from kgen.errors import KgenError
from kgen.ir.op import Op
from kgen.ir.problem import MatrixShape
from kgen.ir.shapes import MAX_SIZE
from kgen.runtime.records import LAST_BUCKET, bucket
from kgen.tuning.nests import NestShape

USUAL_ROWS = (1, 16, 512)  # decoding, a batch of decodes, and a prompt
USUAL_WIDTH = 4096

_AXES = {"matmul": "MNK", "dequantize": "NK", "elementwise": "MN"}


def parse_sizes(text: str) -> dict[str, int]:
    """From "M=1,N=4096,K=4096", or "1x4096x4096". An axis may be left out of the first form."""
    spelled = text.strip().upper()
    if whole := re.fullmatch(r"(\d+)\s*[X,\xd7]\s*(\d+)\s*[X,\xd7]\s*(\d+)", spelled):
        spelled = "M={},N={},K={}".format(*whole.groups())
    words = re.findall(r"[^,\s]+", re.sub(r"\s*=\s*", "=", spelled)) or [""]
    items = [re.fullmatch(r"([MNK])=([0-9]{1,10})", word) for word in words]
    sizes = {item[1]: int(item[2]) for item in items if item}
    if len(sizes) != len(items) or not all(0 < size <= MAX_SIZE for size in sizes.values()):
        raise KgenError(f"cannot read the shape {text!r}. Give each axis once, from 1 up, as in M=1,N=4096,K=4096")
    return sizes


def each_bucket(texts: Iterable[str]) -> list[str]:
    """With a range such as "M=1..512" spelled out: one shape for each bucket of M that it touches."""
    spelled = []
    for text in texts:
        if not (span := re.search(r"(?i)\bM\s*=\s*([0-9]{1,10})\s*\.\.\s*([0-9]{1,10})", text)):
            spelled.append(text)
            continue
        low, high = int(span[1]), int(span[2])
        if not 0 < low <= high:
            raise KgenError(f"cannot read the shape {text!r}. A range of M goes up from 1 or more, as in M=1..512")
        ends = (1 << power for power in range(LAST_BUCKET.bit_length()))
        rows = [min(max(end, low), high) for end in ends if bucket(low) <= end <= bucket(high)]
        spelled += [f"{text[: span.start()]}M={m}{text[span.end() :]}" for m in rows]
    return spelled


def shapes_for(op: Op, given: list[dict[str, int]]) -> list[MatrixShape]:
    """The op's shapes for these sizes. An axis that is not given takes its usual sizes; one that the op lacks is 1."""
    block = op.format.weights if op.format else 1
    shapes = []
    for sizes in given or [{}]:
        for rows in USUAL_ROWS:
            full = {"M": rows, "N": USUAL_WIDTH, "K": -(-USUAL_WIDTH // block) * block} | sizes
            shapes.append(MatrixShape(*(full[axis] if axis in _AXES[op.yaml_kind] else 1 for axis in "MNK")))
    return list(dict.fromkeys(shapes))


def shown(op: Op, shape: MatrixShape | NestShape) -> str:
    """With only the axes that the op has."""
    if isinstance(shape, NestShape):
        return str(shape)
    return ",".join(f"{axis}={size}" for axis, size in zip("MNK", shape, strict=True) if axis in _AXES[op.yaml_kind])
