"""Whole language models: `load` gives one, whose sequences are fed tokens."""

from kgen.llm.model import LanguageModel, Sequence, load

__all__ = ["LanguageModel", "Sequence", "load"]
