"""Times a build's C library, and `load`, beside the same ops through Python: python tools/bench_c_library.py BUILD"""

import ctypes
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from kgen.ops.library import load_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, load, prepare, save
from kgen.runtime.c.processor import thread_count
from kgen.tuning.workbench import as_given

sys.path.append(str(Path(__file__).parents[1] / "tests/production"))
from c_caller import Library, Problem, as_stored, buffer

CASES = [
    *((name, (m, 4096, 4096)) for name in ("linear_w8a8", "linear_q4_k_a8") for m in (1, 128)),
    ("linear_awq_a8", (16, 4096, 4096)),
    ("dequantize_q4_k", (1, 1024, 4096)),
    ("quantize_i8_dynamic", (512, 4096, 1)),
    ("add_u8", (512, 4096, 1)),
]


def least_times(calls: list[Callable[[], object]], turns: int, repeats: int) -> list[float]:
    """In milliseconds. Each turn waits for the other pool's workers to fall asleep."""
    times = [[] for _ in calls]  # type: ignore[var-annotated]
    for _ in range(turns):
        for call, taken in zip(calls, times, strict=True):
            time.sleep(0.001)
            for _ in range(repeats):
                start = time.perf_counter()
                call()
                taken.append(time.perf_counter() - start)
    return [1e3 * min(taken) for taken in times]


def main(build: Path, path: Path) -> None:
    library = Library(build)
    for name, shape in CASES:
        op, problem = load_op(name), Problem(*shape, thread_count())
        arrays = sample_inputs(op, shape)
        constants, tensors = as_given(op, arrays)
        stored = as_stored(op, arrays.get(op.w.name))
        constants = {key: value for key, value in constants.items() if key != "w" or not op.format} | stored
        save(path, op, constants)
        layer, out = prepare(op, constants), dispatch(load(path), tensors)
        outputs = zip(op.output_slots, out if op.is_dynamic else [out], strict=True)
        given = constants | tensors | {slot.name: array for slot, array in outputs}
        packed, workspace = library.packed(op, problem, given), buffer(library.sizes(op, "workspace_bytes", problem)[1])
        buffers = [a for a in (packed, workspace) if a is not None]
        sized = [(ctypes.c_void_p(a.ctypes.data), ctypes.c_size_t(a.size)) for a in buffers]
        arguments = (*(sized[0] if len(sized) > 1 else ()), library._record(op, "tensors", given), *sized[-1])
        run = partial(getattr(library.native, f"kgen_{name}_run"), problem, *arguments)
        assert run() == 0
        runs = [partial(dispatch, one, tensors, out=out) for one in (layer, load(path, mmap=True))]
        python, mapped, native = least_times([*runs, run], 6, 8)
        starts = least_times([partial(prepare, op, constants), partial(load, path)], 3, 1)
        print(
            f"{name} {shape}: Python {python:.3f} ms, mapped {mapped / python:.2f}x that, C {native / python:.2f}x; "
            f"prepare {starts[0]:.1f} ms, load {starts[1]:.1f} ms"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(sys.argv[1]), Path(folder, "layer.kgen"))
