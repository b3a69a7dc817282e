"""Compiles CUDA source with NVRTC and launches it through the real driver bindings."""

import ctypes
import functools
import tempfile
from pathlib import Path

import gpu_model
import numpy as np
from cuda.bindings import driver, nvrtc

from kgen.toolchain.nvrtc import accepted

KERNELS = Path(__file__).parent / "kernels"
Result = driver.CUresult
_folder = tempfile.TemporaryDirectory(prefix="gpu-model-tests-")


class DriverError(Exception):
    def __init__(self, status):
        super().__init__(f"{status.name}: {driver.cuGetErrorString(status)[1].decode()}")


def check(returned):
    status, *values = returned
    if status != Result.CUDA_SUCCESS:
        raise DriverError(status)
    return values[0] if len(values) == 1 else values


@functools.cache
def compile_cubin(source, arch, *options):
    source = (KERNELS / "prelude.cuh").read_text() + source
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], [])[1]
    flags = accepted([f"--gpu-architecture={arch}", "--fmad=false", "--no-cache", *options])
    failed = nvrtc.nvrtcCompileProgram(program, len(flags), flags)[0]

    def fetch(kind):
        data = bytes(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, data)
        return data

    assert not failed, fetch("ProgramLog").decode()
    path = Path(tempfile.mkdtemp(dir=_folder.name), "test.cubin")
    path.write_bytes(fetch("CUBIN"))
    path.with_suffix(".ptx").write_bytes(fetch("PTX").rstrip(b"\0"))
    nvrtc.nvrtcDestroyProgram(program)
    return path


def load(source, name="kernel", **defines):
    """A kernel from source text, or from the file of that name in kernels/."""
    if source.endswith(".cu"):
        source = (KERNELS / source).read_text()
    options = (f"-D{key}={int(value)}" for key, value in defines.items())
    module = check(driver.cuModuleLoad(bytes(compile_cubin(source, gpu_model.settings().arch, *options))))
    return check(driver.cuModuleGetFunction(module, name.encode()))


def upload(array):
    array = np.ascontiguousarray(array)
    address = int(check(driver.cuMemAlloc(array.nbytes)))
    check(driver.cuMemcpyHtoD(address, array.ctypes.data, array.nbytes))
    return address


def download(address, shape, dtype):
    array = np.empty(shape, dtype)
    check(driver.cuMemcpyDtoH(array.ctypes.data, address, array.nbytes))
    return array


def launch_config(grid=(1,), block=32, shared=0, stream=0, cluster=0, programmatic=False):
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = (*grid, 1, 1)[:3]
    config.blockDimX, config.blockDimY, config.blockDimZ = block, 1, 1
    config.sharedMemBytes, config.hStream = shared, driver.CUstream(int(stream))
    clustered, overlapped = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    clustered.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    clustered.value.clusterDim.x, clustered.value.clusterDim.y, clustered.value.clusterDim.z = cluster, 1, 1
    overlapped.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    overlapped.value.programmaticStreamSerializationAllowed = 1
    config.attrs = [clustered] * bool(cluster) + [overlapped] * programmatic
    config.numAttrs = bool(cluster) + programmatic
    return config


def launch(function, *arguments, **shape):
    """Each argument is an integer of up to 64 bits, or bytes."""
    blobs = [a if isinstance(a, bytes) else a.to_bytes(8, "little") for a in arguments]
    buffers = [ctypes.create_string_buffer(blob) for blob in blobs]
    pointers = (ctypes.c_void_p * len(buffers))(*map(ctypes.addressof, buffers))
    check(driver.cuLaunchKernelEx(launch_config(**shape), function, ctypes.addressof(pointers), 0))


def run(function, shape, dtype, *inputs, **options):
    """Launches a kernel whose first parameter is its output, and returns that. Arrays are uploaded."""
    out = int(check(driver.cuMemAlloc(int(np.prod(shape)) * np.dtype(dtype).itemsize)))
    launch(function, out, *(upload(x) if isinstance(x, np.ndarray) else x for x in inputs), **options)
    return download(out, shape, dtype)


def tensor_map(address, rows, row_bytes, box, swizzle=3, stride=None):
    """The 128 bytes that describe a matrix of bytes. The box is (rows, bytes)."""
    encode = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 12)(
        int(driver.cuGetProcAddress(b"cuTensorMapEncodeTiled", 12000, 0)[1])
    )
    storage = ctypes.create_string_buffer(192)
    aligned = -(-ctypes.addressof(storage) // 64) * 64
    sizes, strides = (ctypes.c_uint64 * 2)(row_bytes, rows), (ctypes.c_uint64 * 1)(stride or row_bytes)
    sides, steps = (ctypes.c_uint32 * 2)(box[1], box[0]), (ctypes.c_uint32 * 2)(1, 1)
    check([Result(encode(aligned, 0, 2, address, sizes, strides, sides, steps, 0, swizzle, 0, 0))])
    return ctypes.string_at(aligned, 128)


def each_schedule():
    """Loops over both warp orders and both deliveries."""
    for order in ("forward", "reverse"):
        for delivery in ("late", "immediate"):
            with gpu_model.configured(order=order, delivery=delivery):
                yield order, delivery
