import dataclasses

import gpu_model
import pytest
from cuda.bindings import driver
from gpu_model.settings import Settings


@pytest.fixture(autouse=True)
def model():
    """The model with its default settings, and device 0 current."""
    try:
        gpu_model.install()
    except RuntimeError as error:
        pytest.skip(str(error))
    with gpu_model.configured(**dataclasses.asdict(Settings())):
        driver.cuInit(0)
        driver.cuCtxPushCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
        yield
        driver.cuCtxPopCurrent()
