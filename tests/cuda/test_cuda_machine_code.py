"""Shipped ops compile to the intended instructions, with no spills.

Ops that share their skeleton with many others take the architectures in turn, unless KGEN_TEST_EVERY_ARCH=1.
"""

import os
import re
import subprocess

import pytest
from cuda.pathfinder import find_nvidia_binary_utility
from gpu_bench import ARCHS

from kgen.emitters.cuda.target import TARGET
from kgen.ops.library import load_op, op_names
from kgen.toolchain.binaries import binary

pytestmark = pytest.mark.model_only

ON_ALL = ("linear_q4_k", "linear_q4_k_a8", "linear_int4_g128", "dequantize_q6_k", "quantize_e4m3", "conv2d_w8a8")
STRIDED_INSTRUCTIONS = {"matmul_f32": "FFMA", "broadcast_add_u8": "STG.E.128"}


def builds():
    for index, name in enumerate(op_names()):
        if (op := load_op(name)).kind == "attention":
            continue
        is_dense = op.yaml_kind == "matmul" and not op.format
        every = os.environ.get("KGEN_TEST_EVERY_ARCH") == "1" or is_dense or name in ON_ALL
        yield from ((name, arch) for arch in (ARCHS if every else [ARCHS[index % len(ARCHS)]]))


def machine_code(cubin):
    command = [find_nvidia_binary_utility("nvdisasm"), "-c", cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def intended(op, arch):
    if op.yaml_kind != "matmul" and op.name != "conv2d_w8a8":
        return STRIDED_INSTRUCTIONS.get(op.name)
    if op.format:
        return " HMMA."
    if op.w.blocks:
        return None
    if op.x.dtype.is_integer:
        return " IGMMA." if arch == "sm_90a" else " IMMA."
    return {"sm_80": " FFMA ", "sm_90a": " QGMMA.", "sm_100a": " HMMA."}.get(arch, " QMMA.")


@pytest.mark.parametrize(("name", "arch"), list(builds()))
def test_shipped_op(name, arch):
    op = load_op(name)
    check_machine_code(TARGET.sources(op, arch), intended(op, arch))


def check_machine_code(sources, wanted):
    cubins = [binary(source) for source in sources]
    assert cubins
    for cubin in cubins:
        log = cubin.with_suffix(".log").read_text()
        assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, cubin.name
        assert not re.search("warning|Performance Loss", log), log
    if wanted:
        assert any(wanted in machine_code(cubin) for cubin in cubins)
