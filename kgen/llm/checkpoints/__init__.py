"""The files that language models are published in: GGUF, and Hugging Face's folders."""

from kgen.llm.checkpoints.model_files import ModelFiles
from kgen.llm.checkpoints.sources import open_model
from kgen.llm.checkpoints.tensors import Activations, StoredTensor, stack

__all__ = ["Activations", "ModelFiles", "StoredTensor", "open_model", "stack"]
