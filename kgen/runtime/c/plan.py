"""A job bound to its constants, and the workspace that it takes when the caller gives none."""

import operator
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kgen.emitters.c.layer_kernels import Sources
from kgen.emitters.c.records import Job
from kgen.errors import TensorError
from kgen.runtime.c.native import Binder, Binding

_MOST_KEPT_BYTES = 64 << 20


class JobCall(NamedTuple):
    job: Job
    sources: Sources
    slots: Sequence[np.ndarray | str]  # a constant, or the name of a call's tensor


class _Spare(threading.local):
    """Each thread keeps its largest workspace: fresh pages would cost more than a small product does."""

    buffer = np.empty(0, np.uint8)
    size = 0


_spare = _Spare()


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
            workspace = _spare.buffer if self.workspace_bytes <= _spare.size else self._new_workspace()
        if self._run(workspace, *self._arguments(tensors)):
            raise TensorError(f"workspace has {workspace.nbytes} bytes; this call needs {self.workspace_bytes}")

    def _new_workspace(self) -> np.ndarray:
        buffer = np.empty(self.workspace_bytes, np.uint8)
        if self.workspace_bytes <= _MOST_KEPT_BYTES:
            _spare.buffer, _spare.size = buffer, self.workspace_bytes
        return buffer
