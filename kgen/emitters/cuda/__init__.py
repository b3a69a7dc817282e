"""CUDA sources: a skeleton, a decoder and an epilogue, with no header."""

from kgen.emitters.cuda.render import kernel_source
from kgen.emitters.source import Source
from kgen.ir.op import Op
from kgen.schedule.cuda.candidates import usual_kernels
from kgen.schedule.cuda.nests import usual_nest_kernels

__all__ = ["default_sources", "kernel_source"]


def default_sources(op: Op, arch: str) -> list[Source]:
    """What `kgen build` compiles ahead of time. Any other kernel is compiled when it is first chosen."""
    return [kernel_source(kernel) for kernel in (usual_nest_kernels if op.is_nest else usual_kernels)(op, arch)]
