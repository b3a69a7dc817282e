"""What kgen's CUDA matmuls race against. Each peer gives calls that take turns over copies of its weights."""

import importlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from kgen.ir.problem import MatrixShape

COLD_BYTES = 160 << 20
LIBRARIES = ("humming", "gemlite")  # of 4-bit kernels, with a scale and a zero point for each 128 weights
_GROUP = 128
_FEW_ROWS = 16
_WITH_FP8_BLOCKS, _FIRST_WITH_FP4 = (9, 0), (10, 0)  # compute capabilities

Calls = list[Callable[[], object]]


def copies(weight_bytes: int) -> int:
    return -(-COLD_BYTES // weight_bytes)


def peers(torch: Any, op: str, shape: MatrixShape, libraries: Sequence[str] = ()) -> dict[str, Calls]:
    m, n, k = shape
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    x = normal(m, k)
    if op == "linear_w8a8_dynamic":
        codes = partial(torch.randint, -127, 128, device="cuda", dtype=torch.int8)
        x8, x_scale, w_scale, bias = codes((m, k)), normal(m, 1).float(), normal(n).float(), normal(n)
        weights = [codes((n, k)).T for _ in range(copies(n * k))]
        # Compiled, the epilogue is one kernel: PyTorch at its fastest.
        finish = torch.compile(lambda sums, a, b, c: (sums * (a * b) + c).bfloat16(), dynamic=True)

        def unfused(w: Any) -> Any:
            return finish(torch._int_mm(x8, w), x_scale, w_scale, bias)

        return {"_int_mm + epilogue": [partial(unfused, w) for w in weights]}
    if op == "linear_fp8_block":
        is_offered = torch.cuda.get_device_capability() == _WITH_FP8_BLOCKS
        return {"scaled_mm": [fp8_block(torch, shape) for _ in range(copies(n * k))]} if is_offered else {}
    if op.startswith("linear_fp8"):
        by_row = op.endswith("rowwise")
        scales = [normal(size if by_row else ()).float().abs() for size in ((m, 1), (1, n))]
        x8 = (x * 64).to(torch.float8_e4m3fn)
        weights = [(normal(n, k) * 64).to(x8.dtype).T for _ in range(copies(n * k))]
        return {"_scaled_mm": [partial(torch._scaled_mm, x8, w, *scales, out_dtype=x.dtype) for w in weights]}
    if op.startswith("gated_"):  # one matmul for both, as vLLM has them
        gate = torch.compile(lambda sums: torch.nn.functional.silu(sums[:, :n]) * sums[:, n:], dynamic=True)
        weights = [normal(2 * n, k).T for _ in range(copies(4 * n * k))]
        return {"bf16": [partial(lambda w: gate(torch.mm(x, w)), w) for w in weights]}
    found: dict[str, Calls] = {"bf16": [partial(torch.mm, x, normal(n, k).T) for _ in range(copies(2 * n * k))]}
    if op.endswith("_a4"):
        if torch.cuda.get_device_capability() >= _FIRST_WITH_FP4:
            found["scaled_mm"] = [fp4(torch, shape, "nvfp4" in op) for _ in range(copies(n * k // 2))]
        return found
    makers = {"_weight_int4pack_mm": _int4pack} if m <= _FEW_ROWS else {}
    makers |= {name: {"humming": _humming, "gemlite": _gemlite}[name] for name in libraries}
    for name, make in makers.items():
        found[name] = [partial(make(torch, n, k), x) for _ in range(copies(n * k // 2))]
    return found


def grouped(torch: Any, ids: Any, weights: Any) -> Callable[[], object]:
    """On rows that are sorted by expert already. kgen's time includes sorting them."""
    experts, _, k = weights.shape
    x = torch.randn(ids.numel(), k, device=ids.device, dtype=weights.dtype)
    ends = (ids.reshape(-1, 1) <= torch.arange(experts, device=ids.device)).sum(0, dtype=torch.int32)
    return partial(torch.nn.functional.grouped_mm, x, weights.mT, offs=ends)


def fp8_block(torch: Any, shape: MatrixShape, device: str = "cuda") -> Callable[[], object]:
    (m, n, k), functional = shape, torch.nn.functional
    x, w = ((torch.randn(rows, k, device=device) * 64).to(torch.float8_e4m3fn) for rows in (m, n))
    x_scales = torch.rand(k // 128, m, device=device).T, functional.ScalingType.BlockWise1x128
    w_scales = torch.rand(n // 128, -(-k // 512) * 4, device=device).T, functional.ScalingType.BlockWise128x128
    return partial(functional.scaled_mm, x, w.T, *x_scales, *w_scales)


def fp4(torch: Any, shape: MatrixShape, is_nvfp4: bool, device: str = "cuda") -> Callable[[], object]:
    """On activations that are quantized already. kgen's time includes quantizing them."""
    (m, n, k), functional = shape, torch.nn.functional
    block, scale_type = (16, torch.float8_e4m3fn) if is_nvfp4 else (32, torch.float8_e8m0fnu)
    recipe, swizzle = getattr(functional.ScalingType, f"BlockWise1x{block}"), functional.SwizzleType.SWIZZLE_32_4_4
    codes = partial(torch.randint, 0, 256, device=device, dtype=torch.uint8)
    x, w = (codes((rows, k // 2)).view(torch.float4_e2m1fn_x2) for rows in (m, n))
    sizes = (-(-rows // 128) * 128 * -(-k // block // 4) * 4 for rows in (m, n))
    x_scales, w_scales = (torch.ones(size, device=device).to(scale_type) for size in sizes)
    return partial(functional.scaled_mm, x, w.T, x_scales, recipe, w_scales, recipe, swizzle, swizzle)


def _int4pack(torch: Any, n: int, k: int) -> Callable[[Any], Any]:
    w = torch._convert_weight_to_int4pack(torch.randint(0, 256, (n, k // 2), device="cuda", dtype=torch.uint8), 8)
    factors = torch.randn(k // _GROUP, n, 2, device="cuda", dtype=torch.bfloat16)
    return lambda x: torch._weight_int4pack_mm(x, w, _GROUP, factors)


def _humming(torch: Any, n: int, k: int) -> Callable[[Any], Any]:
    weights = {"dtype": "uint4", "group_size": _GROUP, "has_zero_point": True}
    with torch.device("cuda"):
        layer = importlib.import_module("humming.layer").HummingLayer(n, k, weights, torch_dtype=torch.bfloat16)
    layer.load_from_unquantized(torch.randn(n, k, device="cuda", dtype=torch.bfloat16))
    layer.transform()
    return layer


def _gemlite(torch: Any, n: int, k: int) -> Callable[[Any], Any]:
    gemlite = importlib.import_module("gemlite")
    types = {"input_dtype": gemlite.DType.BF16, "output_dtype": gemlite.DType.BF16}
    layer = gemlite.GemLiteLinear(4, group_size=_GROUP, in_features=k, out_features=n, **types)
    scales, zeros = torch.rand(2, n * k // _GROUP, 1, device="cuda", dtype=torch.bfloat16)
    layer.pack(torch.randint(0, 16, (n, k), device="cuda", dtype=torch.uint8), scales, zeros * 15, None)
    return layer
