"""Runs ops on each instruction set, inside guarded buffers.

Where the processor lacks one, Arm's run under qemu, and x86's on `x86_model`. Tests of every instruction set take the
usual ones. With KGEN_TEST_ISA they take only the one that it names, and if that is modelled, so does target="c".
"""

import os
import shutil
import struct
import subprocess
import tempfile
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import x86_model

from kgen.emitters.c.isa import ISAS
from kgen.emitters.c.records import Job, set_function
from kgen.emitters.c.unit import runtime_source
from kgen.reference.compare import mismatch, poisoned
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.c import native
from kgen.runtime.c.backend import CBackend
from kgen.runtime.quantizer import native as quantizer
from kgen.runtime.stepwise import Stepwise
from kgen.toolchain import cc, features
from kgen.toolchain.binaries import binary, digest
from kgen.toolchain.cache import entry
from kgen.tuning.workbench import as_given

CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"
_EMULATED_PROCESSORS = {"i8mm": "max", "neon": "neoverse-n1", "armv8": "cortex-a53"}  # the last two have no more
_GUARD = 256
_folder = tempfile.TemporaryDirectory(prefix="kgen-neon-")
_USUAL = ("avx512vnni", "avx512", "avx2", "neon", "portable")
_LACKED = [isa for isa in ISAS if cc.missing_features(isa)]
_HAS_EMULATOR = shutil.which(CROSS_COMPILER) and shutil.which(EMULATOR)
EMULATED = [isa for isa in _LACKED if ISAS[isa].architecture == "aarch64" and _HAS_EMULATOR]
MODELLED = [isa for isa in _LACKED if ISAS[isa].architecture == "x86_64" and "avx2" not in _LACKED]
POSSIBLE = [isa for isa in ISAS if isa not in _LACKED or isa in EMULATED + MODELLED]

_asked = os.environ.get("KGEN_TEST_ISA")
_wanted = [_asked] if _asked else [cc.host_isa(), *(isa for isa in _USUAL if isa not in MODELLED)]
RUNNABLE = [isa for isa in POSSIBLE if isa in _wanted]
EVERY_ISA = [pytest.param(isa) for isa in RUNNABLE]


def _binary(source):
    return binary(x86_model.modelled(source) if source.machine in MODELLED else source)


native.binary = quantizer.binary = _binary
if _asked in MODELLED:
    features.present().update(feature.name for feature in ISAS[_asked].features)


@cache
def _cross_compiled(source):
    def fill(folder):
        command = [CROSS_COMPILER, *cc.flags(source), "-x", "c", "-", "-o", folder / "kernel.so"]
        subprocess.run(command, input=source.text, text=True, check=True)

    return str(entry(f"cross-{digest(source)}", fill) / "kernel.so")


@cache
def _replayer(isa):
    path = Path(_folder.name, "replay")
    subprocess.run([CROSS_COMPILER, "-O1", Path(__file__).with_name("replay.c"), "-o", path, "-ldl"], check=True)
    library = subprocess.check_output([CROSS_COMPILER, "-print-file-name=libc.so.6"], text=True)
    return [EMULATOR, "-cpu", _EMULATED_PROCESSORS[isa], "-L", Path(library.strip()).resolve().parents[1], path]


def _bind_in_emulator(isa, job, sources, slots):
    command = [*_replayer(isa), _cross_compiled(runtime_source())]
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
    return (
        _Emulated(ISAS[isa], partial(_bind_in_emulator, isa)) if isa in EMULATED else CBackend(ISAS[isa], native.bind)
    )


def prepared(op, constants, isa, **attributes):
    if not cc.missing_features(isa):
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
