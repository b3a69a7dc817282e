"""Runs an op's kernels through `dispatch`, and judges them."""

import contextlib
import os
import re
import subprocess
import warnings
from unittest import mock

import numpy as np
import pytest
from cuda.pathfinder import find_nvidia_binary_utility

from kgen.emitters.cuda.render import kernel_source
from kgen.emitters.cuda.schedule.candidates import generated_choices
from kgen.ir.op import Op
from kgen.ops.library import load_op
from kgen.reference.compare import mismatch, poisoned
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.cuda.timing import to_device, to_host
from kgen.spec.dtypes import DTYPES
from kgen.toolchain.binaries import binary
from kgen.tuning.workbench import as_given

ON_HARDWARE = os.environ.get("KGEN_TEST_GPU") == "1"
ARCHS = ("sm_80", "sm_89", "sm_90a", "sm_100a", "sm_120a")


def on(arch, *values):
    """A parameter set for one architecture of the model. A real GPU runs it whatever it is, unless it needs wgmma."""
    marks = [] if ON_HARDWARE and "wgmma" not in values else [pytest.mark.arch(arch)]
    return pytest.param(*values, marks=marks, id="-".join(map(str, (arch, *values))))


def only_on(arch, *values, marks=()):
    """A parameter set that a real GPU runs only if it is of this architecture."""
    return pytest.param(*values, marks=[pytest.mark.arch(arch), *marks], id="-".join(map(str, (arch, *values))))


def machine_code(cubin):
    command = [find_nvidia_binary_utility("nvdisasm"), "-c", cubin]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def check_machine_code(sources, wanted):
    cubins = [binary(source) for source in sources]
    assert cubins
    for cubin in cubins:
        log = cubin.with_suffix(".log").read_text()
        assert "0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads" in log, cubin.name
        assert not re.search("warning|Performance Loss", log), log
    if wanted:
        assert any(wanted in machine_code(cubin) for cubin in sorted(cubins, key=lambda cubin: "mma" not in cubin.name))


class Case:
    def __init__(self, op, shape, dtype=None, extreme=False, seed=0, edit=None, at_call=()):
        """`edit` changes the sampled arrays. `at_call` names constants to withhold from `prepare`."""
        self.spec = op if isinstance(op, Op) else load_op(op)
        self.op = self.spec.with_x_dtype(DTYPES[dtype]) if dtype else self.spec
        self.arrays = sample_inputs(self.op, shape, seed=seed, extreme=extreme)
        if edit:
            edit(self.arrays)
        self.constants, self.host_tensors = as_given(self.op, self.arrays)
        self.host_tensors |= {name: self.constants.pop(name) for name in at_call}
        self.layer = prepare(self.spec, self.constants, target="cuda")
        self.tensors = {name: to_device(array) for name, array in self.host_tensors.items()}
        self.signature = self.layer.signature(self.tensors)

    @property
    def problem(self):
        return self.layer.backend.call(self.layer.layers[0], self.signature.problems[0][1])

    def choices(self, kernel, **settings):
        """Those of one kernel with these settings, also if the cost model would never offer them."""
        main = getattr(self.problem, "main", self.problem)
        choices = self.layer.candidates(self.tensors) if kernel == "cublaslt" else generated_choices(main)
        return [c for c in choices if c.kernel == kernel and all(c[key] == v for key, v in settings.items())]

    def steps(self, choice):
        return self.layer.backend.launches(self.layer.layers[0], self.signature.problems[0][1], choice)

    def check_tiling(self, kernel, instruction, **settings):
        """Runs the least and the most split of one tiling, and looks at its machine code."""
        found = self.choices(kernel, **settings)
        for choice in dict.fromkeys((found[0], found[-1])):
            self.check(choice)
        check_machine_code([kernel_source(each) for each in self.steps(choice).kernels], instruction)

    def one_of_each_kernel(self):
        return list({choice.kernel: choice for choice in reversed(self.layer.candidates(self.tensors))}.values())

    @contextlib.contextmanager
    def only(self, choice=None):
        """The layer, which runs this choice also if the cost model would never offer it, and never another."""
        layer = self.layer.pinned(choice) if choice else self.layer
        offered = [choice] if choice else layer.candidates(self.tensors)
        with mock.patch.object(layer.backend, "candidates", return_value=offered), warnings.catch_warnings():
            warnings.simplefilter("error")
            yield layer

    def run(self, choice=None):
        outputs = [to_device(poisoned(o.caller_shape, o.slot.dtype.numpy)) for o in self.signature.outputs]
        with self.only(choice) as layer:
            workspace = to_device(poisoned((layer.workspace_bytes(self.tensors),), np.dtype(np.uint8)))
            dispatch(layer, self.tensors, out=tuple(outputs), workspace=workspace)
        return {o.slot.name: to_host(array) for o, array in zip(self.signature.outputs, outputs, strict=True)}

    def fault(self, got, tolerance=None):
        tolerance = self.layer.backend.tolerance(self.layer.layers[0], self.op) if tolerance is None else tolerance
        return mismatch(self.op, self.arrays, got, tolerance=tolerance)

    def check(self, choice=None, tolerance=None):
        got = self.run(choice)
        assert self.fault(got, tolerance) is None, choice or self.layer.choice(self.tensors)
        return got[self.op.output.name]

    def check_each_kernel(self):
        return [self.check(choice) for choice in self.one_of_each_kernel()]

    def on_the_cpu(self):
        return dispatch(prepare(self.spec, self.constants, target="c"), self.host_tensors)
