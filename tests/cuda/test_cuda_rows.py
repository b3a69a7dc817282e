"""Row functions, scatters and outputs in a format, as CUDA kernels."""

import numpy as np
import pytest
from random_formats import draw_format
from row_cases import CASES, check_case, check_format

from kgen.errors import TensorError
from kgen.runtime import dispatch, prepare, synchronize
from kgen.runtime.cuda.timing import to_device, to_host
from kgen.spec.format import read_format
from kgen.tuning.workbench import bound_call


def runner(op, **attributes):
    layer = prepare(op, {}, target="cuda", **attributes)

    def run(arrays):
        tensors = {
            n: {k: to_device(p) for k, p in a.items()} if isinstance(a, dict) else to_device(a)
            for n, a in arrays.items()
        }
        results = bound_call(layer, tensors, layer.backend.timer)(layer)
        results = results if isinstance(results, tuple) else (results,)
        return {slot.name: to_host(result) for slot, result in zip(op.output_slots, results, strict=True)}

    return run


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name != "cache_write")) for name in CASES]
)
def test_a_case_in_both_orders_of_warps(name, model):
    for order in ("forward", "reverse"):
        model(order=order)
        check_case(name, runner)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8, 11))
def test_a_random_format_has_the_bytes_of_the_reference(seed, tmp_path):
    check_format(read_format(draw_format(seed, tmp_path)), runner)


def test_an_index_out_of_range_is_reported_and_nothing_is_written():
    y, ids = to_device(np.zeros((4, 8), np.float32)), np.arange(200) % 4
    ids[170] = 4
    dispatch("scatter", {"x": to_device(np.ones((200, 8), np.float32)), "ids": to_device(ids), "y": y})
    with pytest.raises(TensorError, match="4"):
        synchronize(y)
    assert not to_host(y).any()
