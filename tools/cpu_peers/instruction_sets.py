"""Holds the peers to the instruction set that kgen is asked for."""

import os

from kgen.toolchain.cc import host_isa

# oneDNN's name for each, and that of PyTorch's own kernels.
_CAPS = {"avx2": ("AVX2", "avx2"), "avxvnni": ("AVX2_VNNI", "avx2"), "avx512": ("AVX512_CORE", "avx512")}


def hold_peers(target: str) -> bool:
    """Call it before PyTorch is imported. Returns whether ONNX Runtime, which has no such switch, is a fair peer."""
    isa = target.partition(":")[2] or host_isa()
    if isa in _CAPS:
        os.environ["ONEDNN_MAX_CPU_ISA"], os.environ["ATEN_CPU_CAPABILITY"] = _CAPS[isa]
    if isa != host_isa():
        print(f"ONNX Runtime cannot be held to {isa}: race it on a processor that has nothing better")
    return isa == host_isa()
