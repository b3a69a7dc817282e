"""NVRTC, of CUDA 12 or 13. It needs no GPU and no driver."""

import ctypes
import platform
import re
import sys
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from kgen.emitters.cuda.schedule.machine import arch_name, capability, usual_machine
from kgen.emitters.source import Source
from kgen.errors import TargetError
from kgen.toolchain.build_rules import BuildRules

SOURCE_SUFFIX = ".cu"
BINARY_SUFFIX = ".cubin"
IS_FOR_HOST = False
DEFAULT_ARCH = "sm_80"

_REGISTER_LIMIT = "MOST_REGISTERS"  # a macro by which a source lets kgen raise its limit until nothing spills
_MOST_REGISTERS = 255
_MORE_REGISTERS = 24
_NO_CACHE = "--no-cache"  # a hit in NVRTC's own cache leaves the log empty
_FIRST_WITH_A_CACHE = (12, 9)  # earlier ones refuse that flag
_CUDA_12_WHEEL = "nvidia/cuda_nvrtc/lib/libnvrtc.so.12"


def flags(source: Source) -> tuple[str, ...]:
    return (
        f"--gpu-architecture={source.machine}",
        "--std=c++17",
        "--fmad=false",  # fusions are defined step by step
        "--ptxas-options=-v",
        _NO_CACHE,
    )


def accepted(options: Iterable[str]) -> list[bytes]:
    """Those that this NVRTC has."""
    return [flag.encode() for flag in options if flag != _NO_CACHE or _version() >= _FIRST_WITH_A_CACHE]


@cache
def _version() -> tuple[int, ...]:
    return _checked(_nvrtc().nvrtcVersion())


def compiler_version() -> str:
    return "NVRTC {}.{}".format(*_version())


def cuda_major(compiler: str) -> int:
    """Of a text from `compiler_version`. Its cubins load on every driver of that CUDA or a later one."""
    return int(found[0]) if (found := re.search("[0-9]+", compiler)) else 0


def arch_for(major: int, minor: int) -> str:
    """What to compile for a GPU of this compute capability.

    If NVRTC does not know the GPU, that is the first of the latest family that it does. The GPU then runs the cubin if
    it is of that family, and otherwise has its driver compile the PTX.
    """
    own = arch_name(major, minor)
    try:
        (known,) = _checked(_nvrtc().nvrtcGetSupportedArchs())
    except TargetError:  # then only builds have kernels
        return own
    if capability(own) in known:
        return own
    return f"sm_{max(number for number in known if number % 10 == 0 and number <= capability(own))}"


def compile_into(source: Source, folder: Path) -> None:
    """Writes the cubin, with the PTX and the assembler's report of registers and spills beside it."""
    files = _compile(source)
    if _REGISTER_LIMIT in source.text:
        while _spills(files) and (registers := _registers(files)) < _MOST_REGISTERS:
            roomier = _compile(source, f"-D{_REGISTER_LIMIT}={min(registers + _MORE_REGISTERS, _MOST_REGISTERS)}")
            if _spills(roomier) and _registers(roomier) <= registers:
                break
            files = roomier
    for suffix, content in files.items():
        (folder / f"{source.name}{suffix}").write_bytes(content)


def _spills(files: dict[str, bytes]) -> bool:
    return b" 0 bytes spill stores" not in files[".log"]


def _registers(files: dict[str, bytes]) -> int:
    return max(map(int, re.findall(rb"Used (\d+) registers", files[".log"])), default=_MOST_REGISTERS)


def _compile(source: Source, *more_flags: str) -> dict[str, bytes]:
    nvrtc = _nvrtc()
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.text.encode(), f"{source.name}.cu".encode(), 0, [], []))
    try:
        options = accepted([*flags(source), *more_flags])
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _output(program, "ProgramLog").rstrip(b"\0")
        if status:
            raise TargetError(f"NVRTC could not compile {source.name}:\n{log.decode(errors='replace')[:4000]}")
        return {BINARY_SUFFIX: _output(program, "CUBIN"), ".ptx": _output(program, "PTX").rstrip(b"\0"), ".log": log}
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _nvrtc() -> ModuleType:
    if sys.platform != "linux":
        raise TargetError(f"no CUDA compiler: kgen's CUDA target needs Linux, and this is {platform.system()}")
    try:
        from cuda.bindings import nvrtc

        # The bindings take an NVRTC that is loaded already, and otherwise the newest.
        wheel = next((path for folder in sys.path if (path := Path(folder, _CUDA_12_WHEEL)).is_file()), None)
        if wheel and _is_on_cuda_12():
            ctypes.CDLL(str(wheel.absolute()))
        nvrtc.nvrtcVersion()
    except (ImportError, OSError, RuntimeError) as error:
        raise TargetError(f"no CUDA compiler: cannot load NVRTC ({error}). Install nvidia-cuda-nvrtc") from error
    return nvrtc


def _is_on_cuda_12() -> bool:
    """The bindings count too, so that beside a CUDA 12 PyTorch all processes use one NVRTC, and share their kernels."""
    from cuda import bindings
    from cuda.bindings import driver

    try:
        return bindings.__version__.startswith("12.") or driver.cuDriverGetVersion()[1] < 13000
    except RuntimeError:  # there is no driver
        return False


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise TargetError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def _output(program: Any, kind: str) -> bytes:
    (size,) = _checked(getattr(_nvrtc(), f"nvrtcGet{kind}Size")(program))
    buffer = bytearray(size)
    _checked(getattr(_nvrtc(), f"nvrtcGet{kind}")(program, buffer))
    return bytes(buffer)


class CudaBuildRules(BuildRules):
    can_complete = True

    def machines(self, named: Sequence[str]) -> list[str]:
        for arch in named:
            if not re.fullmatch(r"sm_[0-9]{2,3}a?", arch):
                raise TargetError(f"{arch!r} is not a CUDA architecture. Write one as sm_80 or sm_90a")
            usual_machine(arch)  # refuses one that is too old
        return [arch_for(*divmod(capability(arch), 10)) for arch in named] or [DEFAULT_ARCH]  # as such a GPU will ask


BUILD_RULES = CudaBuildRules()
