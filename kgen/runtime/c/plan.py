"""A job bound to its constants, and the workspace that it takes when the caller gives none."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kgen.emitters.c.layer_kernels import Sources
from kgen.emitters.c.records import Job
from kgen.errors import TensorError
from kgen.runtime.c.native import Binder, Binding
from kgen.runtime.memory import spare_bytes


class JobCall(NamedTuple):
    job: Job
    sources: Sources
    slots: Sequence[np.ndarray | str]  # a constant, or the name of a call's tensor


class CpuPlan:
    def __init__(self, bind: Binder, call: JobCall) -> None:
        job, sources, slots = self.call = call  # native code holds only the slots' addresses
        self.workspace_bytes = job.workspace_bytes
        bindings: list[Binding] = ["argument" if isinstance(slot, str) else slot for slot in slots]
        self._run = bind(job, sources, bindings)
        names = [slot for slot in slots if isinstance(slot, str)]
        self._arguments = operator.itemgetter(*names) if len(names) > 1 else lambda tensors: (tensors[names[0]],)

    def run(self, tensors: Mapping[str, Any], workspace: Any) -> None:
        if workspace is None:
            workspace = spare_bytes(self.workspace_bytes)
        if self._run(workspace, *self._arguments(tensors)):
            raise TensorError(f"workspace has {workspace.nbytes} bytes; this call needs {self.workspace_bytes}")
