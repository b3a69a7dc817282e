"""NVRTC, which needs no GPU and no driver."""

import re
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from kgen.emitters.source import Source
from kgen.errors import TargetError

SOURCE_SUFFIX = ".cu"
BINARY_SUFFIX = ".cubin"

_REGISTER_LIMIT = "MOST_REGISTERS"  # a macro by which a source lets kgen raise its limit until nothing spills
_MOST_REGISTERS = 255
_MORE_REGISTERS = 24


def flags(source: Source) -> tuple[str, ...]:
    return (
        f"--gpu-architecture={source.machine}",
        "--std=c++17",
        "--fmad=false",  # fusions are defined step by step
        "--ptxas-options=-v",
        "--no-cache",  # a hit in NVRTC's own cache leaves the log empty
    )


@cache
def compiler_version() -> str:
    return "NVRTC {}.{}".format(*_checked(_nvrtc().nvrtcVersion()))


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
        options = [flag.encode() for flag in (*flags(source), *more_flags)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = _output(program, "ProgramLog").rstrip(b"\0")
        if status:
            raise TargetError(f"NVRTC could not compile {source.name}:\n{log.decode(errors='replace')[:4000]}")
        return {BINARY_SUFFIX: _output(program, "CUBIN"), ".ptx": _output(program, "PTX").rstrip(b"\0"), ".log": log}
    finally:
        nvrtc.nvrtcDestroyProgram(program)


@cache
def _nvrtc() -> ModuleType:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise TargetError(f"no CUDA compiler: cannot load NVRTC ({error}). Install nvidia-cuda-nvrtc") from error
    return nvrtc


def _checked(result: tuple[Any, ...]) -> tuple[Any, ...]:
    if result[0]:
        raise TargetError(f"NVRTC failed with {result[0].name}")
    return result[1:]


def _output(program: Any, kind: str) -> bytes:
    (size,) = _checked(getattr(_nvrtc(), f"nvrtcGet{kind}Size")(program))
    buffer = bytearray(size)
    _checked(getattr(_nvrtc(), f"nvrtcGet{kind}")(program, buffer))
    return bytes(buffer)
