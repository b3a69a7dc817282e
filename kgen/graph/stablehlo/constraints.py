"""The specification's constraints on quantized programs, by their labels.

MLIR's verifier checks nearly all constraints, and words them itself. The rest are checked where their op is converted.
"""

import re

from kgen.errors import ModelError
from kgen.graph.stablehlo.types import UnsupportedStablehlo, tensor_type

_TYPES = "quantized types"


def _of_products(dot: int, convolution: int) -> str:
    return f"C{dot} of dot_general, C{convolution} of convolution"


# A phrase of the verifier's, and the constraint that it stands for.
_LABELS = {
    "illegal storage m": f"C3 of {_TYPES}",
    "out of expressed type range": f"C5 and C6 of {_TYPES}",
    "rhs should be quantized for quantized operations": _of_products(14, 28),
    "Zero point of rhs should be 0": "C15 of dot_general",
    "rhs should not be in the contracting dimension": "C16 of dot_general",
    "rhs should be same with kernel_output_feature_dimension": "C29 of convolution",
    "result should be same with output_feature_dimension": "C30 of convolution",
    "mismatched lhs and rhs quantization storage types": _of_products(17, 31),
    "mismatched lhs, rhs and result quantization expressed types": _of_products(18, 32),
    "mismatched rhs and result quantization granularity": _of_products(19, 33),
    "mismatched rhs quantization expressed type and lhs and result": _of_products(20, 34),
    "batching dimension sizes must match": "C9 of dot_general",
    "contracting dimension sizes must match": "C10 of dot_general",
    "to be either quantized or non-quantized": "C2 of add",
    "mismatched operands and result quantization storage types": "C3 of add",
    "mismatched operands and result quantization expressed types": "C4 of add",
    "result is not per_axis quantized but lhs or rhs are": "C5 of add",
    "quantization_dimension of lhs and result are not same": "C6 of add",
    "quantization_dimension of rhs and result are not same": "C7 of add",
    "Expressed type of result expected to be": "C2 of uniform_quantize",
    "expect same quantization scale and zero_point": "C1",
}
_LONGEST = 600  # characters of a message; a per-axis type can have thousands of scales


def explained(message: str) -> str:
    """One of MLIR's messages, with the constraint's label."""
    # Of a quantized type that is invalid, the verifier says only that the op does not take it.
    if got := re.search(r"but got '(tensor<[^']*>)'$", message):
        try:
            tensor_type(got[1])
        except UnsupportedStablehlo:
            pass
        except ModelError as error:
            return str(error)
    label = next((label for phrase, label in _LABELS.items() if phrase in message), None)
    message = message if len(message) <= _LONGEST else f"{message[:_LONGEST]}..."
    return f"breaks constraint {label}: {message}" if label else message


def constrain(holds: object, label: str, rule: str) -> None:
    if not holds:
        raise ModelError(f"breaks constraint {label}: {rule}")
