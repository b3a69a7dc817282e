import subprocess
import sys
from pathlib import Path

import gpu_peers
import pytest

from kgen.ir.problem import MatrixShape

TOOLS = Path(__file__).parents[2] / "tools"


@pytest.mark.model_only
def test_a_rehearsal_on_the_model(tmp_path):
    path = tmp_path / "report.md"
    command = [sys.executable, TOOLS / "emulate-gpu", sys.executable, TOOLS / "gpu-check", "-o", path]
    done = subprocess.run(command, capture_output=True, text=True)
    report = path.read_text()
    assert done.returncode == 0, report
    assert "rehearsal on the CPU model" in report
    assert report.count("| passed |") == 6
    assert "linear_w8a8_dynamic  M=1,N=64,K=256" in report
    assert "experts_mxfp4        M=1,N=64,K=256" in report


@pytest.mark.slow
@pytest.mark.model_only
def test_pytorch_takes_the_peers_shapes_and_strides():
    torch, shape = pytest.importorskip("torch"), MatrixShape(48, 256, 768)
    ids, weights = torch.zeros(24, 2, dtype=torch.int32), torch.zeros(4, 256, 768, dtype=torch.bfloat16)
    calls = [gpu_peers.grouped(torch, ids, weights), gpu_peers.fp8_block(torch, shape, "meta")]
    calls.append(gpu_peers.fp4(torch, shape, True, "meta"))  # for MXFP4, the check with no GPU counts bytes as codes
    assert [call().shape for call in calls] == [(48, 256)] * 3
