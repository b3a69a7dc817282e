"""Loads kernels and launches them."""

import ctypes
import struct
import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from kgen.emitters.cuda.render import kernel_source
from kgen.emitters.cuda.schedule.launches import CudaKernel
from kgen.emitters.source import Source
from kgen.runtime.cuda.device import Device
from kgen.runtime.cuda.driver import Refused, call, cu, failure, launch_failure
from kgen.toolchain.binaries import binary

_FIELD_CODES = {"map": "128s", "pointer": "Q", "long": "q", "float": "f", "int": "i"}
_MOST_ARGUMENT_BYTES = 4096
_STREAMS_KEPT = 64


class _Arguments(threading.local):
    """The driver copies a launch's argument before it returns, so each thread needs only one."""

    def __init__(self) -> None:
        self.bytes = ctypes.create_string_buffer(_MOST_ARGUMENT_BYTES)
        self._pointers = (ctypes.c_void_p * 1)(ctypes.addressof(self.bytes))
        self.address = ctypes.addressof(self._pointers)


_arguments = _Arguments()


@cache
def _function(device: Device, source: Source) -> Any:
    path = binary(source, device.check_compiler)
    with device.setting_up():
        status, module = cu.cuModuleLoad(bytes(path))
        if status == cu.CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU:  # it is newer than NVRTC
            status, module = cu.cuModuleLoad(bytes(path.with_suffix(".ptx")))
        if status:
            raise failure(f"loading {path}", status)
        function = call(cu.cuModuleGetFunction, module, source.name.encode())
        attribute = cu.CUfunction_attribute
        static = call(cu.cuFuncGetAttribute, attribute.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
        most = device.machine.shared_bytes - static
        call(cu.cuFuncSetAttribute, function, attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, most)
    return function


class KernelLauncher:
    """A kernel with its grid."""

    def __init__(
        self, device: Device, kernel: CudaKernel, blocks: int, threads: int, shared_bytes: int = 0, cluster: int = 1
    ) -> None:
        source = kernel_source(kernel)
        self._device, self._name = device, source.name
        self._function = _function(device, source)
        self._layout = struct.Struct("=" + "".join(_FIELD_CODES[kind] for _, kind in kernel.fields))
        self._blocks, self._threads, self._shared_bytes, self._cluster = blocks, threads, shared_bytes, cluster
        self._configs: dict[int, Any] = {}

    def fit(self, persistent: bool) -> None:
        """Raises Refused if the GPU cannot run it. A persistent kernel keeps only as many blocks as run at once."""
        with self._device.setting_up():
            if self._cluster > 1:
                status, count = cu.cuOccupancyMaxActiveClusters(self._function, self._config(0))
                each = self._cluster
            else:
                sizes = (self._function, self._threads, self._shared_bytes)
                status, count = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor(*sizes)
                each = self._device.machine.multiprocessors
        if status:
            raise launch_failure(self._name, status)
        if not count:
            raise Refused(f"{self._name} does not fit this GPU")
        if persistent:
            self._blocks, self._configs = min(self._blocks, count * each), {}

    def launch(self, values: Sequence[Any], stream: int) -> None:
        """The device must be current."""
        self._layout.pack_into(_arguments.bytes, 0, *values)
        config = self._configs.get(stream) or self._config(stream)
        (status,) = cu.cuLaunchKernelEx(config, self._function, _arguments.address, 0)
        if status:
            raise launch_failure(self._name, status)

    def _config(self, stream: int) -> Any:
        config, attributes = cu.CUlaunchConfig(), []
        config.gridDimX, config.gridDimY, config.gridDimZ = self._blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = self._threads, 1, 1
        config.sharedMemBytes, config.hStream = self._shared_bytes, cu.CUstream(stream)
        if self._device.machine.has_clusters:
            overlap = cu.CUlaunchAttribute()
            overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            attributes.append(overlap)
        if self._cluster > 1:
            cluster = cu.CUlaunchAttribute()
            cluster.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = self._cluster, 1, 1
            attributes.append(cluster)
        config.attrs, config.numAttrs = attributes, len(attributes)
        if len(self._configs) >= _STREAMS_KEPT:
            self._configs = {}
        self._configs[stream] = config
        return config
