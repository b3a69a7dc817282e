#!/usr/bin/env python3
"""Exports a Hugging Face decoder to ONNX with past keys and values, and with MatMulNBits weights of 4 bits.

`plain` is Optimum's export, in which attention is spelled out. It needs optimum-onnx and onnx-ir, and Optimum pins an
older transformers, so give it an environment of its own. `fused` is that of onnxruntime-genai's model builder, which
has GroupQueryAttention.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path


def plain(name: str, out: Path, scratch: Path) -> None:
    import onnx
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
    from optimum.exporters.onnx import main_export

    main_export(name, scratch, task="text-generation-with-past", do_validation=False, no_post_process=True)
    model = onnx.load(scratch / "model.onnx")
    quantizer = MatMulNBitsQuantizer(
        model, block_size=32, is_symmetric=True, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    onnx.save(quantizer.model.model, out / "model.onnx")


def fused(name: str, out: Path, scratch: Path) -> None:
    from huggingface_hub import snapshot_download

    source = snapshot_download(name, allow_patterns=["*.json", "*.txt", "model*.safetensors"])
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-p", "int4", "-e", "cpu"]
    subprocess.run([*builder, "-i", source, "-o", str(out), "-c", str(scratch)], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=("plain", "fused"))
    parser.add_argument("out", type=Path, help="a folder")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        {"plain": plain, "fused": fused}[options.kind](options.model, options.out, Path(scratch))


if __name__ == "__main__":
    main()
