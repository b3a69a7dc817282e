"""Rewrites generated/samples/: a few generated sources, kept in the repository to be read."""

import shutil
from pathlib import Path

from kgen.emitters.target import target_named
from kgen.ops.library import load_op
from kgen.toolchain.binaries import compiler

FOLDER = Path(__file__).resolve().parents[1] / "generated" / "samples"
SAMPLES = (  # an op, a target and machine, a word in the name of one of its kernels, and what that kernel is
    ("linear_w8a8", "c", "avx512vnni", "kgen_gemm", "microkernel"),
    ("linear_w8a8", "c", "avx2", "epilogue", "epilogue"),
    ("linear_q4_k_a8", "c", "neon", "gemv", "gemv"),
    ("conv2d_w8a8", "c", "avx512vnni", "igemm_u8i8", "microkernel"),
    ("linear_q4_k", "cuda", "sm_80", "mma_weights", "mma"),
    ("linear_fp8", "cuda", "sm_90a", "wgmma", "wgmma"),
    ("quantize_i8_dynamic", "tpc", "gaudi2", "", "tpc"),
)


def samples() -> dict[str, str]:
    """By file name."""
    files = {}
    for name, target, machine, word, role in SAMPLES:
        sources = target_named(target).sources(load_op(name), machine)
        text = next(source.text for source in sources if word in source.name)
        files[f"{name}_{role}_{machine}{compiler(target).SOURCE_SUFFIX}"] = text
    return files


def main() -> None:
    files = samples()
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir(parents=True)
    for name, text in files.items():
        (FOLDER / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
