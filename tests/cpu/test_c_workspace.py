"""The size query of the C interface, and its check of the caller's length."""

import ctypes

import numpy as np
import pytest

from kgen.emitters.c.records import Job
from kgen.emitters.c.unit import runtime_source
from kgen.errors import TensorError
from kgen.ir.attributes import read_attributes
from kgen.ops.library import load_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import prepare
from kgen.toolchain.binaries import binary

OK, BAD_JOB, SHORT_WORKSPACE = range(3)


def job_of(threads, scratch_bytes=0, shared_bytes=0):
    return Job(threads=threads, scratch_bytes=scratch_bytes, shared_bytes=shared_bytes)


def query(job):
    size = ctypes.c_size_t(7)
    return ctypes.CDLL(str(binary(runtime_source()))).kgen_workspace_bytes(bytes(job), ctypes.byref(size)), size.value


def convolution(**sizes):
    op, attributes = load_op("conv2d_w8a8"), {"padding": 1, "groups": sizes.pop("groups", 1)}
    arrays = sample_inputs(op, {"KH": 3, "KW": 3} | sizes, read_attributes(op, attributes), 0, False)
    x = arrays.pop("x")
    return prepare(op, arrays, target="c", **attributes), x


@pytest.mark.parametrize("job", [job_of(3), job_of(3, 256), job_of(2, 128, shared_bytes=2**40)])
def test_native_code_and_python_agree_on_the_size(job):
    assert query(job) == (OK, job.workspace_bytes)


@pytest.mark.parametrize("job", [job_of(0), job_of(1, -128), job_of(256, 2**62)])
def test_a_bad_job_has_a_status_and_no_size(job):
    assert query(job) == (BAD_JOB, 7)


def test_a_missing_workspace_is_refused():
    run = ctypes.CDLL(str(binary(runtime_source()))).kgen_run
    assert run(bytes(job_of(1, 128)), None, None, ctypes.c_size_t(1000)) == SHORT_WORKSPACE


def test_native_code_refuses_a_workspace_that_is_one_byte_short():
    layer, x = convolution(B=1, H=5, W=5, C=8, O=16)
    plan = layer.backend.launcher(layer.layers[0], layer.signature({"x": x}).problems[0][1], layer.choice({"x": x}))
    y, workspace = np.full(5 * 5 * 16, 9, np.uint8), np.full(plan.workspace_bytes - 1, 9, np.uint8)
    with pytest.raises(TensorError, match=f"needs {plan.workspace_bytes}"):
        plan.run({"x": x.ravel(), "y": y}, workspace)
    assert (y == 9).all() and (workspace == 9).all()


@pytest.mark.parametrize(("side", "channels", "groups"), [(3, 8, 1), (28, 64, 1), (28, 48, 48)])
def test_the_workspace_does_not_grow_with_the_batch(side, channels, groups):
    layer, x = convolution(B=1, H=side, W=side, C=channels, O=channels, groups=groups)
    assert len({layer.workspace_bytes({"x": np.repeat(x, batch, 0)}) for batch in (1, 2, 64)}) == 1


def test_the_workspace_of_a_large_image_is_no_copy_of_it():
    layer, _ = convolution(B=1, H=3, W=3, C=64, O=64)
    x = np.empty((1, 1024, 1024, 64), np.uint8)
    assert layer.workspace_bytes({"x": x}) / layer.backend.processor.threads < x.nbytes / 64
