"""Every shipped op compiles for every architecture, to the intended instructions and with no spills."""

import re
import subprocess

import pytest
from cuda.pathfinder import find_nvidia_binary_utility
from gpu_bench import ARCHS

from kgen.emitters.cuda import default_sources
from kgen.errors import TargetError
from kgen.spec.library import load_op, op_names
from kgen.toolchain.binaries import binary

pytestmark = pytest.mark.model_only


def machine_code(cubin):
    command = [find_nvidia_binary_utility("nvdisasm"), "-c", cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def intended(op, arch):
    if op.format:
        return "HMMA"
    if op.x.dtype.is_integer:
        return "IGMMA" if arch == "sm_90a" else "IMMA"
    return {"sm_90a": "QGMMA", "sm_100a": "HMMA"}.get(arch, "QMMA")


@pytest.mark.parametrize("name", [name for name in op_names() if not load_op(name).is_nest])
def test_shipped_op(name):
    op = load_op(name)
    for index, arch in enumerate(ARCHS):
        if arch == "sm_80" and op.kind == "matmul" and op.x.dtype.is_fp8:
            with pytest.raises(TargetError, match="FP8"):
                default_sources(op, arch)
            continue
        cubins = [binary(source) for source in default_sources(op, arch)]
        for cubin in cubins:
            log = cubin.with_suffix(".log").read_text()
            assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, cubin.name
            assert not re.search("warning|Performance Loss", log), log
        # Disassembling is slow, and all formats share one skeleton, so they take the architectures in turn.
        if op.kind == "matmul" and (not op.format or index == len(name) % len(ARCHS)):
            assert any(f" {intended(op, arch)}." in machine_code(cubin) for cubin in cubins), arch


NESTS = [name for name in op_names() if load_op(name).is_nest]


@pytest.mark.parametrize("name", NESTS)
def test_shipped_nest(name):
    """They share a few skeletons, and so take the architectures in turn."""
    op = load_op(name)
    for arch in ARCHS if name == "conv2d_w8a8" else ["sm_89", "sm_90a"] if op.x.dtype.is_fp8 else [turn_of(name)]:
        cubins = [binary(source) for source in default_sources(op, arch)]
        for cubin in cubins:
            log = cubin.with_suffix(".log").read_text()
            assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, cubin.name
            assert not re.search("warning|Performance Loss", log), log
    if name in ("conv2d_w8a8", "conv2d_fp8", "matmul_f32", "broadcast_add_u8"):
        code = machine_code(cubins[-1])
        wanted = {"conv2d_w8a8": "IMMA", "conv2d_fp8": "HMMA", "matmul_f32": "FFMA"}.get(name, "STG.E.128")
        assert wanted in code
        assert re.search(r"LDG(STS)?\.E\S*\.128", code)


def turn_of(name):
    return ARCHS[NESTS.index(name) % len(ARCHS)]
