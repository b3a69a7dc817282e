"""Attention through the commands and the C library."""

import numpy as np
import pytest
from c_caller import Library, SampledCall
from commands import kgen

from kgen.ops.library import load_op
from kgen.reference.compare import mismatch
from kgen.toolchain import c_library


@pytest.mark.slow
def test_the_commands_take_attention(tmp_path, monkeypatch):
    monkeypatch.setenv("KGEN_PATH", str(tmp_path))
    shape = ("--shape", "T=6,B=3,Pages=9,D=64,H=4,Hkv=2,window=5")
    assert "Dv=64,Bounds=4,Entries=9" in kgen("explain", "paged_attention_q4_0_a8", *shape).out
    assert "agrees with the reference" in kgen("bench", "attention", "--shape", "T=20,S=99,H=4,Hkv=2,softcap=5").out
    assert "paged_attention_q8_0" in kgen("autotune", "paged_attention_q8_0", *shape).out
    skipped = kgen("build", "attention", "-o", tmp_path / "gaudi", "--target", "tpc", status=1).out
    assert "Skipped attention for tpc:gaudi2: kgen has no Gaudi kernel for this attention" in skipped


@pytest.mark.slow
@pytest.mark.skipif(not c_library.IS_POSSIBLE, reason="the library is for Linux")
def test_the_c_library_has_attention(tmp_path):
    kgen("build", "attention", "paged_attention_q4_0_a8", "-o", tmp_path, "--target", "c", "-j", 1)
    library, heads = Library(tmp_path), {"H": 6, "Hkv": 2, "D": 64, "Dv": 32}
    paged = heads | {"T": 40, "B": 3, "Bounds": 4, "Pages": 30, "Page": 8, "Entries": 24}
    for name, sizes, settings in [
        ("attention", heads | {"T": 1, "S": 700}, {}),
        ("attention", heads | {"T": 30, "S": 50, "D": 20}, {"causal": False, "scale": 0.5}),
        ("paged_attention_q4_0_a8", paged, {"window": 9, "softcap": 2.0}),
    ]:
        call = SampledCall(library, load_op(name), sizes, settings)
        call.members |= {"scale": 0, "window": 0, "is_bidirectional": not call.attributes.causal, **settings}
        status, got = call.run()
        assert (status, mismatch(call.op, call.inputs, got, call.attributes)) == ("OK", None)
    assert call.run(paged_kv_indices=np.full(24, 30, np.int32))[0] == "BAD_INDEX"
    assert library.native.kgen_refused_tensor() == b"paged_kv_indices"
    for changed in ({"hkv": 4}, {"hkv": 0}, {"d": 48}, {"page": 0}, {"softcap": -1.0}, {"scale": np.nan}):
        assert library.sizes(call.op, "workspace_bytes", call.problem(**changed))[0] == "BAD_SIZE", changed
