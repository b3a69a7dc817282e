"""Copies between views on one GPU."""

from kgen.emitters.cuda.schedule.launches import CudaKernel, FieldKind, ceil_div
from kgen.emitters.cuda.schedule.tiles import CopyTiles
from kgen.errors import TensorError
from kgen.runtime.cuda.device import Device
from kgen.runtime.cuda.kernels import KernelLauncher
from kgen.runtime.tensors import DeviceArray

_TILES = CopyTiles()
_FIELDS: list[tuple[str, FieldKind]] = [("from", "pointer"), ("to", "pointer"), ("count", "long")]
_FIELDS += [(f"{name}{axis}", "long") for axis in range(_TILES.axes) for name in ("length", "from_step", "to_step")]
_FIELDS += [("size", "int")]


def copy_view(device: Device, source: DeviceArray, destination: DeviceArray, stream: int) -> None:
    """Both have the same shape and type."""
    if not source.size:
        return
    axes = [
        axis for axis in zip(source.shape, source.byte_strides, destination.byte_strides, strict=True) if axis[0] > 1
    ]
    if len(axes) > _TILES.axes:
        raise TensorError(f"a strided tensor on a GPU may have {_TILES.axes} axes, not {len(axes)}. Make it contiguous")
    axes = axes[::-1] + [(1, 0, 0)] * (_TILES.axes - len(axes))
    kernel = CudaKernel("copy", device.machine.arch, _TILES, tuple(_FIELDS))
    launcher = KernelLauncher(device, kernel, ceil_div(source.size, _TILES.threads), _TILES.threads)
    steps = (number for axis in axes for number in axis)
    with device.current():
        launcher.launch([source.pointer, destination.pointer, source.size, *steps, source.dtype.itemsize], stream)
        device.streams.note_work(stream)
