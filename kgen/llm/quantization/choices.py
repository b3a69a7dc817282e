"""Which encodings each matrix may get: from patterns, from the default, or from a list for `bits` to choose among."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from kgen.errors import KgenError, ModelError
from kgen.llm.checkpoints.schemes.layer import shipped_format
from kgen.llm.quantization.matrices import Encoding, ModelMatrix
from kgen.llm.writers.gguf import ggml_type
from kgen.runtime.format_rules import FormatRule, by_pattern
from kgen.runtime.formats import WeightFormat
from kgen.spec.format import Format

_STAND_INS = ("q2_0", "iq4_nl", "q5_0", "q5_1", "q8_0", "int8_row")  # with short blocks, from the smallest
_CANDIDATES = ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q4_0", "q4_1", *_STAND_INS)
_SMALLEST = ("iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s")  # slow to quantize, and to run
_SMALLEST_BELOW = 4  # bits a weight


class MatrixChoice(NamedTuple):
    encodings: Sequence[Encoding]  # several if `bits` is to choose
    misfit: Format | None = None  # what was asked for, if the rows are not whole blocks of it


def choices_of(
    matrices: Sequence[ModelMatrix], rules: Sequence[FormatRule], bits: float | None, to_gguf: bool
) -> dict[ModelMatrix, MatrixChoice]:
    """A matrix that nothing is asked for stays as it is."""
    defaults = [_encoding(rule.encoding) for rule in rules if rule.pattern is None]
    if not rules and bits is None:
        raise KgenError("say what to quantize to: give a format, such as q4_0, or a number of bits")
    if len(defaults) > 1 and bits is None:
        raise KgenError("only one format can be for all matrices. Give the others a pattern, as in '*down*=q8_0'")
    for encoding in (_encoding(rule.encoding) for rule in rules if to_gguf):
        if not ggml_type(encoding):
            raise ModelError(f"GGUF has no format {encoding.name}. To write a folder, leave out the .gguf")
    names = [name for matrix in matrices for name in matrix.part.names]
    matched, choices = by_pattern(rules, names, "matrix that can be quantized"), {}
    for matrix in matrices:
        if (asked := _matched(matrix, matched)) is None and bits is not None:
            shipped = map(shipped_format, _CANDIDATES + _SMALLEST * (bits < _SMALLEST_BELOW))
            fitting = [each for each in (*defaults, *shipped) if _fits(each, matrix, to_gguf)]
            choices[matrix] = MatrixChoice([*fitting, _floats(matrix)])
        elif asked is None and not defaults:
            choices[matrix] = MatrixChoice([matrix.encoding])
        elif _fits(asked := defaults[0] if asked is None else asked, matrix, to_gguf):
            choices[matrix] = MatrixChoice([asked])
        else:
            assert isinstance(asked, Format)
            larger = [fmt for fmt in map(shipped_format, _STAND_INS) if fmt.bits_per_weight >= asked.bits_per_weight]
            fitting = [fmt for fmt in larger if _fits(fmt, matrix, to_gguf)]
            choices[matrix] = MatrixChoice([*fitting, _floats(matrix)][:1], asked)
    return choices


def _encoding(given: WeightFormat | np.dtype) -> Encoding:
    return given._spec if isinstance(given, WeightFormat) else given


def _matched(matrix: ModelMatrix, matched: dict[str, WeightFormat | np.dtype]) -> Encoding | None:
    first, *others = (matched.get(name) for name in matrix.part.names)
    for name, other in zip(matrix.part.names[1:], others, strict=True):
        if other is not first:
            raise KgenError(
                f"the patterns treat {matrix.name} and {name} differently, but a layer's experts run as one matrix. "
                "Write * for the expert's number"
            )
    return None if first is None else _encoding(first)


def _fits(encoding: Encoding, matrix: ModelMatrix, to_gguf: bool) -> bool:
    if not isinstance(encoding, Format):
        return True
    return not matrix.shape[-1] % encoding.k_multiple and not (to_gguf and not ggml_type(encoding))


def _floats(matrix: ModelMatrix) -> np.dtype:
    """Of 16 bits."""
    own = matrix.tensors[0].dtype
    return own if own is not None and own.itemsize == 2 else np.dtype(np.float16)
