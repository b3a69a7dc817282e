"""A graph's state in a GPU's memory."""

import numpy as np

from kgen.runtime.cuda.buffers import allocate
from kgen.runtime.cuda.device import Device
from kgen.runtime.cuda.driver import call, cu


class DeviceState:
    def __init__(self, device: Device, shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._device, self.array = device, allocate(device, shape, dtype)

    def copy_from(self, other: "DeviceState", size: int) -> None:
        if size:
            with self._device.current():
                call(cu.cuMemcpyDtoDAsync, self.array.pointer, other.array.pointer, size, self._device.own_stream)
            self._device.wait_for(self._device.own_stream)

    def discard(self, start: int, end: int) -> None:
        """An allocation is freed only whole."""
