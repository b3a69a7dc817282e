import subprocess
import sys
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[2] / "tools"


@pytest.mark.model_only
def test_a_rehearsal_on_the_model(tmp_path):
    path = tmp_path / "report.md"
    command = [sys.executable, TOOLS / "emulate-gpu", sys.executable, TOOLS / "gpu-check", "-o", path]
    done = subprocess.run(command, capture_output=True, text=True)
    report = path.read_text()
    assert done.returncode == 0, report
    assert "rehearsal on the CPU model" in report
    assert report.count("| passed |") == 4
    assert "linear_w8a8_dynamic  M=1,N=64,K=256" in report
