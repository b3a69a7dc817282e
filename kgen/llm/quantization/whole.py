"""`kgen.llm.quantize`, and the report that it returns."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kgen.errors import KgenError, out_of_memory
from kgen.llm.checkpoints import open_model
from kgen.llm.evaluation import StageProgress
from kgen.llm.imatrix import importance_for
from kgen.llm.quantization.budget import LossSurvey, allowed_bytes, cheapest
from kgen.llm.quantization.choices import MatrixChoice, choices_of
from kgen.llm.quantization.layers import LayerWalk, uncalibrated
from kgen.llm.quantization.matrices import Encoding, ModelMatrix, is_same, matrices_of, vector_sizes
from kgen.llm.stored_model import StoredModel, open_stored
from kgen.llm.text.windows import WINDOW, Text, text_windows
from kgen.llm.writers import write_model
from kgen.llm.writers.destination import check_destination, is_gguf
from kgen.runtime.format_rules import Formats, read_rules
from kgen.spec.document import brief
from kgen.spec.format import Format

CALIBRATION_TOKENS = 16384
_FEWEST_TOKENS = 64
_TOKENS_A_COLUMN = 4  # with fewer, most of what error feedback could gain is lost


class MatrixReport(NamedTuple):
    name: str  # in the source. For experts that are stored apart, the first one's
    role: str
    shape: tuple[int, ...]
    format: str  # or the name of a float type
    bytes: int

    @property
    def bits_per_weight(self) -> float:
        return 8 * self.bytes / math.prod(self.shape)


class QuantizationReport(NamedTuple):
    path: Path
    bytes: int  # of the GGUF file or the safetensors file
    bits_per_weight: float  # of all tensors, with their scales
    matrices: list[MatrixReport]
    tokens: int  # that it was calibrated on
    notes: list[str]


def quantize(
    model: str | os.PathLike[str],
    out: str | os.PathLike[str],
    format: Formats = (),
    *,
    calibrate: Text | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    bits: float | None = None,
    tokens: int = CALIBRATION_TOKENS,
    window: int = WINDOW,
    progress: StageProgress | None = None,
) -> QuantizationReport:
    """Writes a model with its matrices quantized, as a .gguf file or a checkpoint's folder.

    `format` is one for all matrices, or a mapping from patterns of their names to formats, in which "*" is the default.
    `calibrate` is the path of a text file, or a list of tokens; `imatrix` is one of llama.cpp's, in its place. With
    `bits`, matrices that no pattern matches get the formats that are best for a model of so many bits a weight.
    `progress` is called with the name of a stage, the steps that are done, and their number.
    """
    if calibrate is not None and imatrix is not None:
        raise KgenError("give a text to calibrate on or an imatrix, not both. A text gives the better model")
    if bits is not None and not (isinstance(bits, int | float | np.number) and 0 < bits <= 32):
        raise KgenError(f"bits is {brief(bits)}; expected the bits a weight of the whole model, such as 4.5")
    rules, path, show = read_rules(format), Path(os.path.expanduser(out)), progress or (lambda *_: None)
    source = open_stored(model)
    check_destination(path, source.files)
    choices = choices_of(matrices_of(source), rules, bits, is_gguf(path))
    windows = None if calibrate is None else text_windows(source, calibrate, tokens, _FEWEST_TOKENS, window)
    importance = _Importance({} if imatrix is None else importance_for(source, imatrix))
    other_weights, other_bytes = vector_sizes(source, is_gguf(path))
    weights = other_weights + sum(matrix.size for matrix in choices)
    try:
        encodings = {matrix: choice.encodings[0] for matrix, choice in choices.items()}
        if bits is not None:
            candidates = {matrix: choice.encodings for matrix, choice in choices.items()}
            allowed = allowed_bytes(candidates, bits, other_bytes, weights)
            losses = LossSurvey(source, candidates, windows, importance.of).losses(show)
            encodings = dict(zip(candidates, cheapest(candidates, losses, allowed), strict=True))
        changed = {matrix: each for matrix, each in encodings.items() if not is_same(each, matrix.encoding)}
        unreached = _write(source, path, changed, windows, importance, show)
    except MemoryError as error:
        raise out_of_memory(f"quantizing {source.files.path}", error) from None

    reports = [MatrixReport(m.name, m.role, m.shape, each.name, m.bytes_in(each)) for m, each in encodings.items()]
    in_formats = [matrix for matrix, encoding in changed.items() if isinstance(encoding, Format)]
    notes = [*_misfit_notes(choices), *_source_notes(in_formats, unreached)]
    if windows is not None:
        notes += _text_notes(in_formats, windows.size)
    elif imatrix is not None:
        notes += importance.notes(in_formats)
    if bits is not None and windows is None:
        notes.append("With no text to calibrate on, formats were chosen by running random tokens")
    size = 8 * (other_bytes + sum(report.bytes for report in reports)) / weights
    return QuantizationReport(
        path, open_model(path).nbytes, size, reports, 0 if windows is None else windows.size, notes
    )


class _Importance(NamedTuple):
    by_name: Mapping[str, np.ndarray]

    def of(self, matrix: ModelMatrix) -> np.ndarray | None:
        """[experts, K]."""
        if matrix.name not in self.by_name:
            return None
        return np.stack([self.by_name[name] for name in matrix.part.names]).reshape(matrix.count, -1)

    def notes(self, matrices: Sequence[ModelMatrix]) -> Iterator[str]:
        found = {matrix: self.of(matrix) for matrix in matrices}
        if lacking := [matrix for matrix, values in found.items() if values is None and matrix.role != "embedding"]:
            yield f"The imatrix has nothing for {_listed(lacking)}, so there every column counted alike"
        if idle := [matrix for matrix, values in found.items() if values is not None and not values.any(axis=1).all()]:
            yield f"In the imatrix, no token reached some experts of {_listed(idle)}, so they are not calibrated"


def _write(
    source: StoredModel,
    path: Path,
    changed: Mapping[ModelMatrix, Encoding],
    windows: np.ndarray | None,
    importance: _Importance,
    progress: StageProgress,
) -> dict[int, list[int]]:
    """Gives the experts of each layer that no token reached."""
    walk = None if windows is None else LayerWalk(source, changed, windows)
    results = walk or (uncalibrated(matrix, each, importance.of(matrix)) for matrix, each in changed.items())
    with write_model(source, path, {name: each for m, each in changed.items() for name in m.part.names}) as writer:
        for done, (matrix, tensors) in enumerate(results, 1):
            for original, tensor in zip(matrix.tensors, tensors, strict=True):
                writer.write(tensor.name, tensor)
                original.release()
            progress("Quantizing matrices", done, len(changed))
    return walk.unreached if walk else {}


def _listed(matrices: Sequence[ModelMatrix]) -> str:
    return matrices[0].name + f" and {len(matrices) - 1} more" * (len(matrices) > 1)


def _misfit_notes(choices: Mapping[ModelMatrix, MatrixChoice]) -> Iterator[str]:
    groups: dict[tuple[int, Format, str], list[ModelMatrix]] = {}
    for matrix, (encodings, asked) in choices.items():
        if asked:
            groups.setdefault((matrix.shape[-1], asked, encodings[0].name), []).append(matrix)
    for (k, asked, name), matrices in groups.items():
        misfit = f"Rows of {k} are not whole blocks of {asked.name}, which have {asked.weights}"
        yield f"{misfit}. So {_listed(matrices)} got {name}"


def _source_notes(matrices: Sequence[ModelMatrix], unreached: Mapping[int, list[int]]) -> Iterator[str]:
    if twice := [matrix for matrix in matrices if isinstance(matrix.encoding, Format)]:
        yield f"The source had quantized {_listed(twice)} already, so the errors add up. Start from floats if you can"
    if unreached:
        layer, experts = next(iter(unreached.items()))
        yield (
            f"No token reached {sum(map(len, unreached.values()))} of the experts, such as number {experts[0]} of "
            f"layer {layer}. Their gate and up are calibrated on all the layer's tokens, and their down on none"
        )


def _text_notes(matrices: Sequence[ModelMatrix], tokens: int) -> Iterator[str]:
    if tokens < (wanted := _TOKENS_A_COLUMN * max((matrix.shape[-1] for matrix in matrices), default=0)):
        yield f"Calibration had only {tokens:,} tokens. With {wanted:,} or more, this model would lose less"
