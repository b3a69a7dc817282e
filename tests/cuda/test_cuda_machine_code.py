"""Shipped ops compile to the intended instructions, with no spills.

Ops that share their skeleton with many others take the architectures and the formats in turn, unless
KGEN_TEST_EVERY_ARCH=1.
"""

import os

import pytest
from gpu_bench import ARCHS, check_machine_code

from kgen.emitters.cuda.target import TARGET
from kgen.ops.library import list_specs, load_op, op_names

pytestmark = pytest.mark.model_only

ON_ALL = ("linear_q4_k", "linear_q4_k_a8", "linear_int4_g128", "dequantize_q6_k", "quantize_e4m3", "conv2d_w8a8")
SOME = (
    "attention",
    "paged_attention_q4_0_a8",
    "gated_q4_k",
    "gated_q6_k_a8",
    "experts_mxfp4",
    "experts_q4_k_a8",
    "experts_nvfp4_a4",
)
STRIDED_INSTRUCTIONS = {"matmul_f32": "FFMA", "broadcast_add_u8": "STG.E.128"}


def is_sampled(op):
    """A family's ops share their main loop, and all ops of a format share its decoder. So the formats take turns."""
    if op.name in (*SOME, *ON_ALL) or op.name.endswith("_a4"):
        return True
    if op.is_fused or op.kind == "attention":
        return False
    if op.output.format or (op.index and op.x.format):
        return op.name.endswith("q8_0")
    if not op.format:
        return True
    families = ("linear_{}", "linear_{}_a8", "dequantize_{}", "linear_{}")
    return op.name == families[sorted(list_specs("format")).index(op.format.name) % 4].format(op.format.name)


def builds():
    is_whole = os.environ.get("KGEN_TEST_EVERY_ARCH") == "1"
    for index, op in enumerate(op for op in map(load_op, op_names()) if is_whole or is_sampled(op)):
        every = is_whole or (op.yaml_kind == "matmul" and not op.format) or op.name in ON_ALL
        own = "sm_120a" if op.name.endswith("_a4") else ARCHS[index % len(ARCHS)]
        yield from ((op.name, arch) for arch in (ARCHS if every else [own]))


def intended(op, arch):
    if op.kind == "attention":
        return " HMMA."
    if op.yaml_kind != "matmul" and not op.is_fused and op.name != "conv2d_w8a8":
        return STRIDED_INSTRUCTIONS.get(op.name)
    if op.format:
        return " OMMA.SF." if op.name.endswith("_a4") and arch == "sm_120a" else " HMMA."
    if op.w.blocks and arch == "sm_80":
        return " HMMA."
    if op.x.dtype.is_integer:
        return " IGMMA." if arch == "sm_90a" else " IMMA."
    return {"sm_80": " FFMA ", "sm_90a": " QGMMA.", "sm_100a": " HMMA."}.get(arch, " QMMA.")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "arch"), list(builds()))
def test_shipped_op(name, arch):
    op = load_op(name)
    check_machine_code(TARGET.sources(op, arch), intended(op, arch))
