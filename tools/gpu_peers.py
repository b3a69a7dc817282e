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
    if op.startswith("linear_fp8"):
        by_row = op.endswith("rowwise")
        scales = [normal(size if by_row else ()).float().abs() for size in ((m, 1), (1, n))]
        x8 = (x * 64).to(torch.float8_e4m3fn)
        weights = [(normal(n, k) * 64).to(x8.dtype).T for _ in range(copies(n * k))]
        return {"_scaled_mm": [partial(torch._scaled_mm, x8, w, *scales, out_dtype=x.dtype) for w in weights]}
    found: dict[str, Calls] = {"bf16": [partial(torch.mm, x, normal(n, k).T) for _ in range(copies(2 * n * k))]}
    makers = {"_weight_int4pack_mm": _int4pack} if m <= _FEW_ROWS else {}
    makers |= {name: {"humming": _humming, "gemlite": _gemlite}[name] for name in libraries}
    for name, make in makers.items():
        found[name] = [partial(make(torch, n, k), x) for _ in range(copies(n * k // 2))]
    return found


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
