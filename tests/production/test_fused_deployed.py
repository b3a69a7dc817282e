"""Experts and several weights in the C library of a build."""

import numpy as np
import pytest
from c_caller import Library, SampledCall
from commands import kgen
from fused_ops import mixture, sizes

from kgen.ops.library import load_op
from kgen.ops.writer import op_text
from kgen.reference.compare import mismatch
from kgen.toolchain import c_library, cc

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not c_library.IS_POSSIBLE, reason="the library is for Linux")]


def test_the_library_packs_every_expert_of_each_of_the_weights(tmp_path):
    whole, shipped = mixture({"dtype": "bf16"}, {"format": "awq(group=32)"}, compute="i8"), load_op("experts_q8_0_a8")
    (tmp_path / "test.yaml").write_text(op_text(whole))
    kgen(
        "build", shipped.name, tmp_path / "test.yaml", "-o", tmp_path / "out", "--target", f"c:{cc.host_isa()}", "-j", 1
    )
    library = Library(tmp_path / "out")
    for tokens in (1, 9):
        shape = sizes(tokens, 64, 24)
        for op, more in ((whole, {}), (shipped, {"N": 21, "...": (3,)}), (shipped, {"...": (3,), "x": ()})):
            call = SampledCall(library, op, shape | more)
            status, got = call.run()
            assert (status, mismatch(op, call.inputs, got)) == ("OK", None)
    assert call.run(ids=np.full((tokens, 3), -1, np.int32))[0] == "BAD_INDEX"
