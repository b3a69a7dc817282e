"""Writes a model again, with some tensors in other types or formats: as a GGUF file, or as a checkpoint's folder."""

from kgen.llm.writers.writer import ModelWriter, write_model

__all__ = ["ModelWriter", "write_model"]
