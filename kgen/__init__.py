"""A declarative generator of quantized inference kernels."""

import importlib
from typing import TYPE_CHECKING, Any

from kgen.errors import KgenError, KgenWarning

if TYPE_CHECKING:
    from kgen.graph.forms import decompose
    from kgen.graph.model import compile
    from kgen.runtime.formats import load_format
    from kgen.runtime.gguf import load_gguf
    from kgen.runtime.quantizer.hessian import Hessian

__version__ = "0.1.0"
__all__ = ["Hessian", "KgenError", "KgenWarning", "compile", "decompose", "load_format", "load_gguf"]

# Imported when first asked for, so that `import kgen` does not pay for NumPy.
_HOMES = {
    "Hessian": "kgen.runtime.quantizer.hessian",
    "compile": "kgen.graph.model",
    "decompose": "kgen.graph.forms",
    "load_format": "kgen.runtime.formats",
    "load_gguf": "kgen.runtime.gguf",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kgen' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
