"""A GPU: its context, what it is, and a stream for kgen's own work."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from kgen.emitters.cuda.schedule.machine import arch_name, usual_machine
from kgen.errors import TargetError
from kgen.runtime.cuda.driver import call, cu
from kgen.runtime.cuda.index_flags import IndexFlag, flag_key
from kgen.runtime.cuda.streams import Streams, is_capturing, order, relaxed_capture
from kgen.toolchain import nvrtc

_OLDEST_DRIVER = 12000
_NO_GPU = 'no GPU for target="cuda"'

_SUSTAINED_SHARE = 0.89  # of the peak clock and memory speed, as an H100 holds them under load


class Device:
    def __init__(self, index: int) -> None:
        self.index = index
        self._handle = call(cu.cuDeviceGet, index)
        capability = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        arch = arch_name(*capability)
        usual = usual_machine(arch)
        # Clocks are in kHz, and memory moves a word on both edges. A GPU that shares the host's memory may report 0.
        peak_bytes_per_us = self._attribute("MEMORY_CLOCK_RATE") * self._attribute("GLOBAL_MEMORY_BUS_WIDTH") / 4000
        self.machine = replace(
            usual,
            bytes_per_us=_SUSTAINED_SHARE * peak_bytes_per_us or usual.bytes_per_us,
            cycles_per_us=_SUSTAINED_SHARE * self._attribute("CLOCK_RATE") / 1000,
            arch=nvrtc.arch_for(*capability),
            multiprocessors=self._attribute("MULTIPROCESSOR_COUNT"),
            shared_bytes=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        self.name = call(cu.cuDeviceGetName, 256, self._handle).partition(b"\0")[0].decode(errors="replace")
        self.driver_version = call(cu.cuDriverGetVersion)
        # All that can change a kernel's speed or its result.
        self.identity = f"{self.name} {arch} {self.machine.multiprocessors} driver {self.driver_version}"
        self._context = call(cu.cuDevicePrimaryCtxRetain, self._handle)
        self._context_address = int(self._context)
        self._thread = threading.local()
        self._index_flags: dict[tuple[int, int], IndexFlag] = {}
        self._followed: dict[tuple[int, int], set[IndexFlag]] = {}  # of other streams, since its last wait
        self.streams = Streams()
        self.unfreed: list[int] = []  # allocations that were dropped during a capture

    def _attribute(self, name: str) -> int:
        return call(
            cu.cuDeviceGetAttribute, getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), self._handle
        )

    def check_compiler(self, compiler: str) -> None:
        """Raises unless the driver loads what this NVRTC makes."""
        if (major := nvrtc.cuda_major(compiler)) > self.driver_version // 1000:
            raise TargetError(
                f"the NVIDIA driver is for CUDA {dotted(self.driver_version)}, and cannot load the kernels of "
                f"{compiler}. Install a driver for CUDA {major}, or CUDA 12's NVRTC with kgen's extra `cuda12`"
            )

    @property
    def is_current(self) -> bool:
        return int(call(cu.cuCtxGetCurrent)) == self._context_address

    @contextmanager
    def current(self) -> Iterator[None]:
        """Leaves the caller's current device as it was."""
        call(cu.cuCtxPushCurrent, self._context)
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """For allocating, loading and probing, which must not break a graph that the caller is capturing."""
        with self.current(), relaxed_capture():
            yield

    @property
    def own_stream(self) -> int:
        """This thread's. It waits for no other stream, and none for it."""
        if not hasattr(self._thread, "lease"):
            with self.setting_up():
                self._thread.lease = self.streams.lease()
        return self._thread.lease.stream

    def wait_for(self, stream: int) -> None:
        """Raises if a kernel in the stream met an index that is out of range."""
        with self.setting_up():
            call(cu.cuStreamSynchronize, stream)
        flags = self._flags_of(stream)
        for flag in flags:
            flag.check()
        if flags:
            self._followed.pop(flag_key(stream), None)

    def order(self, first: int, then: int) -> None:
        """Has `then` follow the work in `first`, so its next wait raises those errors too. The GPU must be current."""
        order(first, then)
        if flag := self._index_flags.get(flag_key(first)):
            self._followed.setdefault(flag_key(then), set()).add(flag)

    def index_flag(self, stream: int) -> IndexFlag:
        if (key := flag_key(stream)) not in self._index_flags:
            with self.setting_up():
                self._index_flags.setdefault(key, IndexFlag())
        return self._index_flags[key]

    def _flags_of(self, stream: int) -> list[IndexFlag]:
        key = flag_key(stream)
        return [flag for flag in (self._index_flags.get(key), *self._followed.get(key, ())) if flag]

    def check_indices(self, stream: int) -> None:
        """For callers that wait by other means than kgen's. It waits only if it has an error to raise."""
        if self._index_flags and any(flag.is_set for flag in self._flags_of(stream)):
            with self.current():
                if not is_capturing(stream):
                    self.wait_for(stream)


def dotted(version: int) -> str:
    """A driver's version of CUDA, such as 12.8 for 12080."""
    return f"{version // 1000}.{version % 1000 // 10}"


def open_device(index: int | None) -> Device:
    """With no index, the caller's current one."""
    count = _device_count()
    if index is None:
        index = _current_index()
    if not 0 <= index < count:
        raise TargetError(f"there is no GPU {index}; the driver has {count}")
    return _device(index)


_device = cache(Device)


@cache
def _device_count() -> int:
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError as error:
        raise TargetError(f"{_NO_GPU}: the NVIDIA driver is not installed, or is older than CUDA 12") from error
    if not status and (version := call(cu.cuDriverGetVersion)) < _OLDEST_DRIVER:
        raise TargetError(f"{_NO_GPU}: the NVIDIA driver is for CUDA {dotted(version)}. Install one for 12 or later")
    if status or not (count := call(cu.cuDeviceGetCount)):
        raise TargetError(f"{_NO_GPU}: the driver finds none that it can use ({status.name})")
    return count


def _current_index() -> int:
    torch = sys.modules.get("torch")
    if torch and torch.cuda.is_initialized():
        return torch.cuda.current_device()  # which need not have a context yet
    return int(call(cu.cuCtxGetDevice)) if int(call(cu.cuCtxGetCurrent)) else 0
