"""An op's constants on a GPU, in one allocation."""

from collections.abc import Mapping

import numpy as np

from kgen.emitters.cuda.schedule.launches import round_up
from kgen.runtime.cuda import buffers
from kgen.runtime.cuda.device import Device
from kgen.runtime.tensors import DeviceArray

_ALIGNMENT = 256


class Resident:
    """What a launch's buffers and scalars name, besides a call's own tensors. Scalars stay on the host."""

    def __init__(self, device: Device, arrays: Mapping[str, np.ndarray]) -> None:
        self._device = device
        self.scalars = {name: array.copy() for name, array in arrays.items() if not array.ndim}
        arrays = {name: array for name, array in arrays.items() if array.ndim}
        self.allocation = buffers.Allocation(device, sum(round_up(a.nbytes, _ALIGNMENT) for a in arrays.values()))
        self._views: dict[str, DeviceArray] = {}
        pointer = self.allocation.pointer
        for name, array in arrays.items():
            buffers.write(device, pointer, [array], device.own_stream)
            self._views[name] = DeviceArray(pointer, array.dtype, array.shape, None, device.index, self.allocation)
            pointer += round_up(array.nbytes, _ALIGNMENT)
        self.pointers = {name: view.pointer for name, view in self._views.items()}

    def read(self) -> dict[str, np.ndarray]:
        """The arrays that it was made from."""
        stream = self._device.own_stream
        return {name: buffers.read(self._device, view, stream) for name, view in self._views.items()} | self.scalars
