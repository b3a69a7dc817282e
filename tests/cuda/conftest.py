"""These tests run on the CPU model of the GPU, or with KGEN_TEST_GPU=1 on the real one."""

import contextlib

import gpu_model
import pytest
from gpu_bench import ON_HARDWARE

from kgen.runtime import api
from kgen.runtime.cuda import device


def pytest_configure(config):
    config.addinivalue_line("markers", "arch(name): needs this architecture; otherwise the model is sm_90a")
    config.addinivalue_line("markers", "model_only: looks inside the CPU model, or needs no GPU at all")


def forget_devices():
    device._device_count.cache_clear()
    device._device.cache_clear()
    api._with_no_constants.cache_clear()


@pytest.fixture
def model():
    """Changes the model's settings until the test ends."""
    with contextlib.ExitStack() as stack:

        def change(**settings):
            if not ON_HARDWARE:
                stack.enter_context(gpu_model.configured(**settings))
                if settings.keys() - {"order", "delivery", "sums"}:
                    forget_devices()

        yield change
    if not ON_HARDWARE:
        forget_devices()


@pytest.fixture(autouse=True)
def gpu(request, model):
    mark = request.node.get_closest_marker("arch")
    if ON_HARDWARE:
        if request.node.get_closest_marker("model_only") or (
            mark and mark.args[0] != device.open_device(None).machine.arch
        ):
            pytest.skip("not for this GPU")
        yield
        return
    try:
        gpu_model.install()
    except RuntimeError as error:
        pytest.skip(str(error))
    model(arch=mark.args[0] if mark else "sm_90a")
    faults = len(gpu_model.faults)
    yield
    assert gpu_model.faults[faults:] == []
