"""Contractions with experts, several weights or a prologue, on each of the main loops."""

from pathlib import Path

import gpu_model
import numpy as np
import pytest
from gpu_bench import Case, only_on
from graph import test_linear_layers as graphs
from op_specs import matmul, op_from, spec_text
from random_formats import draw_format

from kgen.emitters.cuda.schedule.builds import built_kernels
from kgen.errors import TensorError
from kgen.ir.axes import matrix_form
from kgen.ops.library import load_op, op_for_format
from kgen.runtime import dispatch, load, save
from kgen.runtime.cuda.timing import to_device, to_host
from kgen.spec.format import read_format
from kgen.spec.format_columns import GROUPS

EXAMPLES = Path(__file__).parents[2] / "examples"
SCHEDULES = (("forward", "late"), ("reverse", "immediate"))
slow = pytest.mark.slow


def experts_op(x, w, y="dtype: f32, layout: [T, S, N]", fusion=None, **more):
    operands = {"x": x if "layout" in x else f"{x}, layout: [T, K]"}
    operands |= {name: f"{keys}, layout: [E, N, K]" for name, keys in (w if isinstance(w, dict) else {"w": w}).items()}
    ids = "dtype: i32, layout: [T, S], indexes: E"
    return op_from(spec_text("contraction", y, fusion, **operands, ids=ids, **more))


def sizes(tokens=11, slots=2, experts=3, n=21, k=256):
    return {"T": tokens, "S": slots, "...": (slots,), "E": experts, "N": n, "K": k}


def skeletons(case, choice=None):
    assert len(case.layer.stages) == 1
    return [kernel.skeleton for kernel in case.steps(choice or case.layer.choice(case.tensors)).kernels]


def routed(ids):
    return lambda arrays: np.copyto(arrays["ids"], ids)


@pytest.mark.parametrize(
    ("kernel", "instruction", "tile"),
    [only_on("sm_90a", "mma_weights", " HMMA.", 8), only_on("sm_90a", "wgmma_weights", " IGMMA.", 16)],
)
def test_experts_with_no_rows_and_with_nearly_all(model, kernel, instruction, tile):
    op, picks = load_op(EXAMPLES / "experts_gated.yaml"), np.random.default_rng(0).integers(0, 5, (19, 2))
    crowded = np.where(np.arange(38).reshape(19, 2) == 7, 4, 1)
    for ids, (order, delivery) in zip((picks, crowded, [[4, 4]], [[0, 0]] * 8), SCHEDULES * 2, strict=True):
        model(order=order, delivery=delivery, sm_count=7)
        case = Case(op, sizes(len(ids), experts=5, k=512), edit=routed(ids))
        case.check_tiling(kernel, instruction, tile_m=tile, tile_n=64)
        choice = case.choices(kernel, tile_m=tile, tile_n=64)[0]
        assert skeletons(case, choice) == ["group_rows"] * (len(ids) > 1) + ["split_x", kernel]


def test_the_routers_sum_a_bad_id_and_many_experts():
    op = load_op(EXAMPLES / "experts_down.yaml")
    case = Case(op, sizes(slots=3))
    choice = case.choices("mma_weights", tile_m=8, tile_n=16)[0]
    case.check(choice)
    with case.only(choice) as layer:
        for wild in (-1, 3, 2**31 - 1):
            ids = np.where(np.arange(33).reshape(11, 3) == 20, np.int32(wild), case.arrays["ids"])
            with pytest.raises(TensorError, match=f"index {wild} is outside a table of 3"):
                to_host(dispatch(layer, case.tensors | {"ids": to_device(ids)}))
    Case(op, sizes(tokens=1, slots=3)).check(choice)
    Case(op, sizes(tokens=150, slots=2, experts=2, n=5)).check(choice)


@pytest.mark.model_only
def test_a_call_neither_waits_nor_allocates():
    case = Case(load_op(EXAMPLES / "experts_down.yaml"), sizes(slots=3))
    with case.only(case.choices("mma_weights", tile_m=8, tile_n=16)[0]) as layer:
        out, workspace = dispatch(layer, case.tensors), to_device(np.zeros(layer.workspace_bytes(case.tensors), "u1"))
        gpu_model.counters.reset()
        dispatch(layer, case.tensors, out=out, workspace=workspace)
    assert (gpu_model.counters.allocations, gpu_model.counters.synchronizations) == (0, 0)


def test_queries_keys_and_values_share_one_pass_over_x():
    case = Case(load_op(EXAMPLES / "qkv.yaml"), {"M": 3, "Q": 37, "KV": 9, "K": 1280})
    choice = case.choices("mma_weights", tile_m=8, tile_n=16)[-1]
    assert skeletons(case, choice) == ["split_x", "mma_weights", "mma_weights"]
    case.check(choice)


@pytest.mark.parametrize(
    ("kernel", "instruction", "tile"),
    [
        only_on("sm_90a", "wgmma_weights", " HGMMA.", (16, 64)),
        only_on("sm_80", "mma", " HMMA.", (16, 32), marks=[slow]),
    ],
)
def test_a_gated_layer_is_one_gemm(kernel, instruction, tile):
    case = Case("gated_q4_0", (tile[0] + 35, 45, 288), "bf16")
    case.check_tiling(kernel, instruction, tile_m=tile[0], tile_n=tile[1])
    assert skeletons(case, case.choices(kernel)[0]).count(kernel) == 1


BIASES = {"bias": "dtype: f32, layout: [E, N]", "gain": "dtype: f16, layout: [T]", "own": "dtype: f32, layout: [E]"}
BYTES = "dtype: u8, grid: {per: T}", "dtype: i8, grid: {per: [E, N]}"
FP8 = "dtype: e4m3, grid: {per: T}", "dtype: e4m3, grid: {per: E}"
SYMMETRIC = "dtype: i8, grid: {per: [E, N], symmetric: true}"
GATED = {"gate": "dtype: bf16", "up": "dtype: bf16"}


@pytest.mark.parametrize(
    ("kernel", "instruction", "x", "w", "fusion"),
    [
        only_on("sm_90a", "wgmma", " HGMMA.", "dtype: f32", GATED, "(gate + bias) * up * gain + own"),
        only_on("sm_80", "mma", " IMMA.", *BYTES, "acc + bias", marks=[slow]),
        only_on("sm_90a", "wgmma", " QGMMA.", *FP8, "acc", marks=[slow]),
        only_on("sm_80", "mma", " HMMA.", "dtype: f32", "dtype: f16", "acc", marks=[slow]),
        only_on("sm_80", "mma", " HMMA.", "dtype: f16, compute: i8", "dtype: f32", "acc", marks=[slow]),
        only_on("sm_89", "mma_weights", " HMMA.", "dtype: f16", FP8[1], "acc", marks=[slow]),
        only_on("sm_89", "mma_weights", " HMMA.", "dtype: bf16", SYMMETRIC, "acc", marks=[slow]),
    ],
)
def test_experts_with_plain_weights(model, kernel, instruction, x, w, fusion):
    model(sm_count=20)
    op = experts_op(x, w, fusion=fusion, **{name: keys for name, keys in BIASES.items() if name in fusion})
    for tokens in (29, 1):
        case = Case(op, sizes(tokens, k=531))
        assert len(case.layer.stages) == 1
        case.check_tiling(kernel, instruction, tile_m=16, tile_n=64, **({"warp_tiles": 1} if "_" in kernel else {}))


@slow
def test_weights_that_differ_in_format_and_in_their_order_of_columns():
    def shuffle(arrays):
        groups = np.random.default_rng(0).integers(0, 3, (3, 384), np.int32)
        arrays["gate"][GROUPS] = np.stack([groups[0], groups[1] // 2, np.arange(384, dtype=np.int32) // 128])

    x = 'dtype: f16, layout: [T, S, K], prologue: "layer_norm(x, 1e-5) * norm"'
    weights, y = {"gate": "format: gptq", "up": "format: q8_0"}, "dtype: i8, layout: [T, S, N], grid: per_tensor"
    case = Case(experts_op(x, weights, y, "gate * up", norm="dtype: bf16, layout: [K]"), sizes(k=384), edit=shuffle)
    assert skeletons(case).count("group_rows") == 1
    case.check()


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=slow)])
def test_experts_in_random_formats(seed, tmp_path):
    fmt = read_format(draw_format(seed + 40, tmp_path))
    op = op_for_format(("experts_{format}", "experts_{format}_a8")[seed % 2], fmt)
    shape = sizes(3 + 9 * seed, n=19, k=-(-300 // fmt.weights) * fmt.weights) | ({"x": ()} if seed % 2 else {})
    Case(op, shape, ("bf16", "f32")[seed], seed=seed).check()


def test_sums_of_nothing_and_an_output_with_no_columns():
    case = Case(load_op(EXAMPLES / "experts_down.yaml"), sizes(slots=3, k=0))
    assert not case.check(case.choices("mma_weights", tile_m=8, tile_n=16)[0]).any()
    case = Case(load_op(EXAMPLES / "qkv.yaml"), {"M": 3, "Q": 5, "KV": 0, "K": 256})
    case.check(case.choices("mma_weights", tile_m=8, tile_n=16)[0])


@slow
def test_a_saved_layer_keeps_its_packing(tmp_path):
    case = Case(load_op(EXAMPLES / "qkv.yaml"), {"M": 3, "Q": 37, "KV": 9, "K": 1280})
    choice = case.choices("mma_weights", tile_m=8, tile_n=16)[-1]
    expected = case.check(choice)
    save(tmp_path / "layer", case.spec, case.constants, target="cuda")
    case.layer = load(tmp_path / "layer", target="cuda")
    np.testing.assert_array_equal(case.check(choice), expected)


@slow
def test_a_mixture_of_experts_in_a_model():
    kinds = graphs.steps_of(graphs.mixture(), "cuda", x=graphs.X, ids=graphs.IDS, shares=graphs.SHARES)
    assert [kind[:2] for kind in kinds] == [("contraction", 2), ("contraction", 1), ("reduce", 0)]


@pytest.mark.model_only
@pytest.mark.parametrize("name", ["experts_q4_0", "linear_w8a8"])
def test_a_complete_build_has_every_default(name):
    op = load_op(name)
    built = set(built_kernels(op if op.is_fused else matrix_form(op), "sm_90a", complete=True))
    for rows, n, k in ((1, 64, 32), (7, 300, 96), (70, 40, 1056), (900, 600, 64)):
        case = Case(op, sizes(rows, n=n, k=k) | {"M": rows}, "f16" if op.x.choices else None)
        for choice in (choice for choice in case.layer.candidates(case.tensors) if choice.kernel != "cublaslt"):
            assert built.issuperset(case.steps(choice).kernels), choice


@slow
def test_experts_scaled_in_blocks(model):
    op = experts_op("dtype: f32", "dtype: e4m3, grid: {per: [E, N, K], block: [1, 16, 128]}")
    case = Case(op, sizes())
    assert len(case.layer.stages) == 1
    case.check(case.layer.choice(case.tensors))


@slow
def test_a_rotation_runs_before_the_gemm():
    op = matmul('dtype: f32, compute: i8, prologue: "hadamard(x, 64)"', "format: q8_0", "dtype: f32")
    case = Case(op, (2, 9, 128))
    assert [stage.op.kind for stage in case.layer.stages] == ["reduce", "contraction"]
    assert case.fault({"y": to_host(dispatch(case.layer, case.tensors))}, tolerance=0) is None
