"""Whole language models: `load` gives one, whose sequences are fed tokens. `quantize` and `evaluate` work on files."""

import importlib
from typing import TYPE_CHECKING, Any

from kgen.llm.model import LanguageModel, Sequence, load

if TYPE_CHECKING:
    from kgen.llm.evaluation import evaluate
    from kgen.llm.quantization.whole import quantize

__all__ = ["LanguageModel", "Sequence", "evaluate", "load", "quantize"]

# Imported when first asked for, so that loading a model does not pay for the quantizer.
_HOMES = {"evaluate": "kgen.llm.evaluation", "quantize": "kgen.llm.quantization.whole"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kgen.llm' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
