"""Runs ops on each instruction set, inside guarded buffers. NEON runs under qemu where the processor is not Arm."""

import shutil
import struct
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from kgen.emitters.c.isa import ISAS
from kgen.emitters.c.records import Job, set_function
from kgen.emitters.c.unit import runtime_source
from kgen.reference.compare import mismatch, poisoned
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.c.backend import CBackend
from kgen.runtime.stepwise import Stepwise
from kgen.toolchain import cc
from kgen.tuning.workbench import as_given

CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
_GUARD = 256
_folder = tempfile.TemporaryDirectory(prefix="kgen-neon-")


def _is_emulated(isa):
    return isa == "neon" and bool(cc.missing_features(isa) and shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR))


RUNNABLE = [isa for isa in ISAS if not cc.missing_features(isa) or _is_emulated(isa)]
EVERY_ISA = [pytest.param(isa, marks=pytest.mark.skipif(isa not in RUNNABLE, reason="cannot run here")) for isa in ISAS]


@cache
def _cross_compiled(source):
    path = Path(tempfile.mkdtemp(dir=_folder.name), f"{source.name}.so")
    command = [CROSS_COMPILER, *cc.flags(source), "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source.text, text=True, check=True)
    return str(path)


@cache
def _replayer():
    path = Path(_folder.name, "replay")
    subprocess.run([CROSS_COMPILER, "-O1", Path(__file__).with_name("replay.c"), "-o", path, "-ldl"], check=True)
    library = subprocess.check_output([CROSS_COMPILER, "-print-file-name=libc.so.6"], text=True)
    return [EMULATOR, "-cpu", "max", "-L", Path(library.strip()).resolve().parents[1], path]


def _bind_in_emulator(job, sources, slots):
    command = [*_replayer(), _cross_compiled(runtime_source())]
    for role, source in sources.items():
        marked = Job()
        set_function(getattr(marked, job.member), role, 1)
        offset = bytes(marked).index(1)
        command += [_cross_compiled(source), source.name, str(offset)]
    numbers = np.frombuffer(bytearray(job), np.uint8)

    def run(workspace, *arguments):
        given = iter(arguments)
        arrays = [next(given) if isinstance(slot, str) else np.empty(0) if slot is None else slot for slot in slots]
        arrays = [array.reshape(-1).view(np.uint8) for array in (numbers, workspace[: job.workspace_bytes], *arrays)]
        request = b"".join(struct.pack("q", array.size) + array.tobytes() for array in arrays)
        reply = np.frombuffer(subprocess.check_output(command, input=request), np.uint8)
        for array, after in zip(arrays, np.split(reply, np.cumsum([a.size for a in arrays[:-1]])), strict=True):
            array[:] = after

    return run


class _Emulated(CBackend):
    def executable(self, plan, layers, pinned):
        return Stepwise(self, plan, layers, pinned)


def emulated(isa):
    return _Emulated(ISAS[isa], _bind_in_emulator)


def prepared(op, constants, isa, **attributes):
    if not _is_emulated(isa):
        return prepare(op, constants, target=f"c:{isa}", **attributes)
    with mock.patch("kgen.runtime.c.backend.open_backend", return_value=emulated(isa)):
        return prepare(op, constants, target=f"c:{isa}", **attributes)


def run_guarded(layer, tensors):
    """The outputs by name. They and the workspace start poisoned, off a cache line, and between guards."""
    arenas = []

    def guarded(shape, dtype):
        inside = poisoned(shape, dtype).reshape(-1).view(np.uint8)
        arenas.append(np.concatenate([np.full(_GUARD + 4, 0x5A, np.uint8), inside, np.full(_GUARD, 0x5A, np.uint8)]))
        return arenas[-1][_GUARD + 4 : -_GUARD].view(dtype).reshape(shape)

    outputs = {o.slot.name: guarded(o.caller_shape, o.slot.dtype.numpy) for o in layer.signature(tensors).outputs}
    workspace = guarded((layer.workspace_bytes(tensors),), np.dtype(np.uint8))
    workspace[:] = 0xFF
    out = tuple(outputs.values())
    dispatch(layer, tensors, out=out if len(out) > 1 else out[0], workspace=workspace)
    for arena in arenas:
        assert (arena[: _GUARD + 4] == 0x5A).all() and (arena[-_GUARD:] == 0x5A).all()
    return outputs


def check_inputs(op, isa, arrays, late=()):
    """Holds the op against the reference, and returns its output. `late` names constants that the call gives."""
    constants, tensors = as_given(op, arrays)
    tensors |= {name: constants.pop(name) for name in late}
    outputs = run_guarded(prepared(op, constants, isa), tensors)
    fault = mismatch(op, arrays, outputs)
    assert fault is None, fault
    return outputs[op.output.name]


def check(op, isa, shape, seed=0, extreme=False, late=()):
    return check_inputs(op, isa, sample_inputs(op, shape, seed=seed, extreme=extreme), late)
