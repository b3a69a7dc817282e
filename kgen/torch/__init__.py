"""kgen's ops as PyTorch modules, which work in eager mode and under `torch.compile`."""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ModuleNotFoundError("kgen.torch needs PyTorch. Install it, or kgen's extra `torch`", name="torch")

from kgen.torch.layer import Layer
from kgen.torch.linear import Linear
from kgen.torch.pretrained import register_with_transformers
from kgen.torch.replace import replace_linears

__all__ = ["Layer", "Linear", "replace_linears"]

register_with_transformers()
