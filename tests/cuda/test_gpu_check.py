import subprocess
import sys
from pathlib import Path

import bench_gpu_attention
import gpu_peers
import pytest
from gpu_check import PARTS

from kgen.ir.problem import MatrixShape
from kgen.runtime import dispatch

TOOLS = Path(__file__).parents[2] / "tools"
SLOW_PARTS = ("attention", "model")


def rehearsed(path, parts):
    command = [sys.executable, TOOLS / "emulate-gpu", sys.executable, TOOLS / "gpu-check", "-o", path]
    done = subprocess.run([*command, *(f"--part={part}" for part in parts)], capture_output=True, text=True)
    report = path.read_text()
    assert done.returncode == 0, report
    assert "rehearsal on the CPU model" in report
    return report


@pytest.mark.slow
@pytest.mark.model_only
def test_a_rehearsal_on_the_model(tmp_path):
    report = rehearsed(tmp_path / "report.md", [part for part in PARTS if part not in SLOW_PARTS])
    assert report.count("| passed |") == 6
    assert "linear_w8a8_dynamic  M=1,N=64,K=256" in report
    assert "experts_mxfp4        M=1,N=64,K=256" in report


@pytest.mark.slow
@pytest.mark.model_only
def test_a_rehearsal_of_attention_and_a_language_model(tmp_path):
    report = rehearsed(tmp_path / "report.md", SLOW_PARTS)
    assert "attention q8_0" in report and "f16 cache of 0: prefill" in report


@pytest.mark.slow
@pytest.mark.model_only
@pytest.mark.parametrize(("cache", "queries"), [("bf16", 256), ("q8_0", 1)])
def test_attention_and_its_peer_get_the_same_problem(cache, queries):
    torch, bench = pytest.importorskip("torch"), bench_gpu_attention
    given = bench.operands(torch, bench.Shape(2, queries, 256, 4, 2, 32), "cpu")
    ours, theirs = dispatch(bench.op_for(cache), bench.in_pages(torch, cache, "c", *given)), bench.peer(torch, *given)()
    bench.check_agreement(cache, ours, theirs)
    with pytest.raises(SystemExit, match="differ"):
        bench.check_agreement(cache, ours.flip(0), theirs)


@pytest.mark.slow
@pytest.mark.model_only
def test_pytorch_takes_the_peers_shapes_and_strides():
    torch, shape = pytest.importorskip("torch"), MatrixShape(48, 256, 768)
    ids, weights = torch.zeros(24, 2, dtype=torch.int32), torch.zeros(4, 256, 768, dtype=torch.bfloat16)
    calls = [gpu_peers.grouped(torch, ids, weights), gpu_peers.fp8_block(torch, shape, "meta")]
    calls.append(gpu_peers.fp4(torch, shape, True, "meta"))  # for MXFP4, the check with no GPU counts bytes as codes
    assert [call().shape for call in calls] == [(48, 256)] * 3
