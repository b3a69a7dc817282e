"""The files in v1/ are as the first release read and wrote them. Never change them: add a folder for a new version."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from commands import kgen

from kgen.ir.problem import MatrixShape
from kgen.runtime import dispatch, records
from kgen.toolchain.manifest import read_manifest

V1 = Path(__file__).parent / "v1"


@pytest.mark.parametrize("folder", ["specs", "build"])
def test_ops_keep_their_meaning(folder, monkeypatch):
    monkeypatch.setenv("KGEN_PATH", str(V1 / folder))
    block = np.array([[0x00, 0x38, 0xA9, *[0x88] * 15]], np.uint8)  # 0.5 * [1, 2, 0, ...]
    x = np.zeros((2, 32), np.float32)
    x[:, :2] = [[127, 10], [-127, 10]]
    assert dispatch("gate_packed", {"x": x, "w": block}, target="reference").tolist() == [[73.5], [0]]

    tensors = {
        **{"x": np.array([[12, 9]], np.uint8), "x_scale": 0.5, "x_zero_point": 10},
        **{"w": np.array([[3, -4, 100], [1, 2, 0]], np.int8), "w_scale": [1, 0.5, 2], "bias": [1, 0, 0]},
        **{"skip": np.array([[0.5, -1, -1]], np.float32), "y_scale": 1.0, "y_zero_point": 1},
    }
    assert dispatch("layer", tensors, target="reference").tolist() == [[5, -3, 7]]  # from 4.5, -2.5 and 100


def test_a_build_opens_and_can_be_built_over(tmp_path):
    """Its sources and binaries are left out, being of one machine."""
    manifest = read_manifest(V1 / "build")
    assert set(manifest.ops) == {"gate_packed", "gate_q8_0", "layer"}
    assert all(
        manifest.kernels[digest].binary.endswith(".so") for digest in manifest.ops["layer"]["c:portable"].kernels
    )
    out = shutil.copytree(V1 / "build", tmp_path / "build")
    kgen("build", "dequantize_u8", "-o", out, "--target", "c")
    assert list(read_manifest(out).ops) == ["dequantize_u8"]
    assert not list(out.rglob("*.yaml"))


def test_a_tuning_record_is_found(monkeypatch):
    monkeypatch.setenv("KGEN_CACHE", str(V1 / "cache"))
    assert records.lookup("a processor, 2 threads", MatrixShape(13, 4096, 1024)) == "tiles rows=6 columns=64"


def test_exported_records_are_found(monkeypatch):
    monkeypatch.setenv("KGEN_PATH", str(V1 / "exported"))
    record = records.find("a processor, 2 threads", MatrixShape(13, 4096, 1024))
    assert (record.choice, list(record.rejected)) == ("tiles rows=6 columns=64", ["direct"])
