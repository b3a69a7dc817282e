"""CUDA headers, built by nvcc and run."""

import numpy as np
import pytest
from gpu_bench import ON_HARDWARE
from header_programs import NVCC, HeaderProgram, for_cuda
from small_models import convolutional, encoder, recurrent, stacked_rows, wide_layer

import kgen

pytestmark = pytest.mark.skipif(not NVCC, reason="needs nvcc")
slow = pytest.mark.skipif(not ON_HARDWARE, reason="one header of each kind is enough for the model")


@pytest.mark.parametrize(
    ("make", "batch", "arch", "weights_apart"),
    [
        pytest.param(convolutional, 2, "sm_80", False, marks=slow),
        pytest.param(encoder, 2, "sm_80", True, marks=slow),
        pytest.param(convolutional, 2, "sm_90a", True, marks=[slow, pytest.mark.arch("sm_90a")]),
        pytest.param(stacked_rows, 3, "sm_80", False),
        pytest.param(recurrent, 3, "sm_80", False, marks=pytest.mark.slow),
        pytest.param(wide_layer, 300, "sm_90a", True, marks=pytest.mark.arch("sm_90a")),
    ],
)
def test_a_header_gives_the_references_answer(tmp_path, make, batch, arch, weights_apart):
    sample, (build, launcher) = make(), for_cuda(arch, not ON_HARDWARE)
    feed = sample.feed(batch)
    program = HeaderProgram(sample.proto, feed, tmp_path, target="cuda", arch=arch, weights_apart=weights_apart)
    if make is wide_layer:
        assert all(call in program.files[0].read_text() for call in ("cuTensorMapEncodeTiled", "cudaMemcpyAsync"))
    program.build(build)
    got = program.run(feed, launcher)
    for name, want in kgen.compile(sample.proto, target="reference").run(feed).items():
        np.testing.assert_allclose(got[name], want, rtol=0, atol=sample.tolerance, strict=True)
