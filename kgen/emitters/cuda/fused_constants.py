"""The constants of a fused contraction, as its GEMMs read them. Each GEMM has its experts' matrices in order."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from kgen.emitters.cuda.constants import fold, joined, pack_tiles
from kgen.emitters.cuda.packing.dense import bf16_plane, padded
from kgen.emitters.cuda.packing.forms import has_weight_tiles, unpacked_bytes
from kgen.emitters.cuda.schedule.columns import COLUMNS
from kgen.emitters.cuda.schedule.launches import PACKED
from kgen.emitters.cuda.schedule.passes import PassFacts, flat_form, fused_output, merged
from kgen.emitters.cuda.schedule.problem import BF16_PLANES, WeightFacts
from kgen.emitters.matrices import with_whole_grids
from kgen.emitters.target import Constants, Packing
from kgen.formats.form import Unpacked
from kgen.formats.normal import unpack
from kgen.ir.blocks import each_matrix
from kgen.ir.op import Op, Tensor
from kgen.spec.dtypes import BF16, F32
from kgen.spec.format_columns import PADDING, sort_columns

Outputs = tuple[tuple[int, ...], ...]


class _Weights:
    """One tensor's matrices. With act-order each may have its own order of columns, and so its own number of them."""

    def __init__(self, w: Tensor, constants: Constants, experts: int) -> None:
        shape = constants.shapes[w.name]
        self.format, (self.n, self.k) = w.format, shape[-2:]
        self.sources: np.ndarray | None = None
        if not w.format:
            self.plain = constants.arrays[w.name].reshape(experts, self.n, self.k)
            return
        pairs = [sort_columns(w.format, own) for own in each_matrix(constants.formatted[w.name], shape)]
        self.blocks, orders = [blocks for blocks, _ in pairs], [columns.sources for _, columns in pairs if columns]
        if orders:
            self.k = max(map(len, orders))
            self.sources = np.stack([np.pad(own, (0, self.k - len(own)), constant_values=PADDING) for own in orders])

    def read(self, expert: int, rows: slice) -> Unpacked:
        if not self.format:
            return unpacked_bytes(self.plain[expert, rows])
        weights = unpack(self.format, self.blocks[expert], rows)
        if (k := weights.codes.shape[1]) == self.k:
            return weights
        # The columns that this expert lacks repeat its first, and meet zeros.
        codes, *factors = (
            array.take(np.arange(array.shape[1] * self.k // k), axis=1, mode="wrap")
            for array in (weights.codes, *weights.factors.values())
        )
        return Unpacked(codes, dict(zip(weights.factors, factors, strict=True)))


def pack_fused(op: Op, constants: Constants, like: Sequence[PassFacts] = ()) -> Packing:
    """With `like`, the weights lie in the same GEMMs as those did, and have their columns gathered if those had."""
    form, experts = flat_form(op), constants.shapes[op.w.name][0] if op.index else 1
    weights = [_Weights(gemm.op.w, constants, experts) for gemm in form.gemms]
    for number in (number for facts in like if facts.sorted_k for gemms in facts.outputs for number in gemms):
        if (own := weights[number]).sources is None:
            own.sources = np.tile(np.arange(own.k, dtype=np.int32), (experts, 1))
    sources = [None if own.sources is None else own.sources.tobytes() for own in weights]
    orders = [sources.index(own) for own in sources]
    held = {w.name for w in op.weights} | {w.scale.name for w in op.weights if w.scale and w.blocks}
    arrays = {name: array for name, array in with_whole_grids(op, constants).arrays.items() if name not in held}
    passes = []
    for number, outputs in enumerate([facts.outputs for facts in like] or merged(form, orders)):
        first, matmul = weights[outputs[0][0]], form.gemms[outputs[0][0]].op
        if has_weight_tiles(matmul):
            sets = [[weights[each] for each in gemms] for gemms in outputs]
            matrices = [(partial(_read, own, e), own[0].n * len(own)) for e in range(experts) for own in sets]
            packed, facts = pack_tiles(matmul, matrices, first.k)
        else:
            packed, facts = _pack_plain(op, outputs, weights), WeightFacts()
        arrays[f"{PACKED}{number}"] = packed
        if matmul.x.dtype.is_integer:
            folding, folded = fold(matmul, _by_weight_row(op, matmul, first.plain, arrays))
            facts, arrays = WeightFacts(folding), arrays | {f"{name}{number}": own for name, own in folded.items()}
        order = like[number].columns if like else orders[outputs[0][0]]
        if first.sources is not None:
            arrays[f"{COLUMNS}{order}"] = first.sources
        passes.append((outputs, facts.flat(), 0 if first.sources is None else first.k, order))
    return arrays, {"passes": tuple(passes)}


def _by_weight_row(op: Op, matmul: Op, w: np.ndarray, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The constants of one matmul by the matrices of all experts."""
    (experts, n, k), flat = w.shape, dict(arrays)
    for slot in (slot for slot in matmul.input_slots if slot.name in arrays and matmul.owner(slot) != matmul.x):
        by_expert = slot.name in flat_form(op).reach and flat_form(op).reach[slot.name].by_expert
        array = arrays[slot.name].reshape(experts if by_expert else 1, n if slot.layout else 1)
        flat[slot.name] = np.broadcast_to(array, (experts, n)).reshape(-1)
    return flat | {matmul.w.name: w.reshape(experts * n, k)}


def _alternated(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.stack(arrays, axis=1).reshape(-1, arrays[0].shape[1])


def _read(weights: Sequence[_Weights], expert: int, rows: slice) -> Unpacked:
    """Rows of a matrix in which those of the weights alternate."""
    parts = [own.read(expert, slice(rows.start // len(weights), rows.stop // len(weights))) for own in weights]
    factors = {name: _alternated([part.factors[name] for part in parts]) for name in parts[0].factors}
    return Unpacked(_alternated([part.codes for part in parts]), factors)


def _pack_plain(op: Op, outputs: Outputs, weights: Sequence[_Weights]) -> np.ndarray:
    """[plane, expert, column of the GEMM, padded row]. f32 is three planes of bf16."""
    form, first = flat_form(op), weights[outputs[0][0]].plain
    planes, dtype = (BF16_PLANES[F32], BF16.numpy) if first.dtype == F32.numpy else (1, first.dtype)
    heights = [fused_output(form, gemms).columns(weights[gemms[0]].n) for gemms in outputs]
    experts, _, k = first.shape
    pitch = padded(k * dtype.itemsize)

    def matrices() -> Iterator[np.ndarray]:
        for plane, expert in np.ndindex(planes, experts):
            for gemms, height in zip(outputs, heights, strict=True):
                rows = np.zeros((height, pitch // dtype.itemsize), dtype)
                for place, own in enumerate(weights[number] for number in gemms):
                    w = own.plain[expert]
                    rows[place : own.n * len(gemms) : len(gemms), :k] = bf16_plane(w, plane) if planes > 1 else w
                yield rows

    return joined(planes * experts * sum(heights) * pitch, matrices())
