"""Races kgen's paged attention on CUDA against PyTorch's `scaled_dot_product_attention` in bf16. See docs/attention.md.

Calls are replayed from a CUDA graph, and take turns over enough caches that none is in the GPU's own.
"""

import argparse
import importlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from bench_gpu import race
from gpu_peers import copies

from kgen.ir.op import Op
from kgen.ops.library import load_op
from kgen.runtime import dispatch, prepare
from kgen.runtime.cuda.device import open_device
from kgen.spec.dtypes import BF16
from kgen.tuning.shapes import shape_for
from kgen.tuning.workbench import Workbench

PAGE = 128
_AGREEMENT = {"bf16": 0.02, "q8_0": 0.05}  # relative to the norm of y. Coarser caches are held to _COARSE
_COARSE = 0.3


class Shape(NamedTuple):
    """There is either one query, or one for each key."""

    sequences: int
    queries: int
    keys: int
    heads: int = 32
    kv_heads: int = 8
    size: int = 128

    def __str__(self) -> str:
        return f"{self.sequences} x {self.queries} x {self.keys}"


SHAPES = [Shape(1, 1, 4096), Shape(1, 1, 32768), Shape(32, 1, 4096), Shape(1, 2048, 2048), Shape(1, 16384, 16384)]


def op_for(cache: str) -> Op:
    return load_op("paged_attention" if cache == "bf16" else f"paged_attention_{cache}_a8")


def operands(torch: Any, shape: Shape, device: str) -> list[Any]:
    """q, K and V as PyTorch takes them."""
    of_keys = (shape.kv_heads, shape.keys)
    sizes = ((shape.sequences, *own, shape.size) for own in ((shape.heads, shape.queries), of_keys, of_keys))
    return [torch.randn(size, device=device, dtype=torch.bfloat16) for size in sizes]


def peer(torch: Any, q: Any, k: Any, v: Any) -> Callable[[], Any]:
    return partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True)


def in_pages(torch: Any, cache: str, target: str, q: Any, k: Any, v: Any) -> dict[str, Any]:
    """The same as kgen takes them, with the pages shuffled."""
    (sequences, _, queries, _), pages = q.shape, k.shape[2] // PAGE
    places, bounds = torch.randperm(sequences * pages, device=q.device), torch.arange(sequences + 1, device=q.device)
    tensors = {"qo_indptr": bounds * queries, "paged_kv_indptr": bounds * pages, "paged_kv_indices": places}
    tensors["paged_kv_last_page_len"] = torch.full_like(bounds[1:], PAGE)
    tensors = {name: table.int() for name, table in tensors.items()} | {
        "q": q.transpose(1, 2).flatten(0, 1).contiguous()
    }
    for name, values in (("paged_k_cache", k), ("paged_v_cache", v)):
        paged = values.transpose(1, 2).reshape(-1, PAGE, k.shape[1], k.shape[3])[places.argsort()].contiguous()
        tensors[name] = (
            paged if cache == "bf16" else dispatch(prepare(f"quantize_{cache}", {}, target=target), {"x": paged})
        )
    return tensors


def check_agreement(cache: str, ours: Any, theirs: Any) -> None:
    want = theirs.transpose(1, 2).flatten(0, 1).float()
    if not (error := float((ours.float() - want).norm() / want.norm())) < _AGREEMENT.get(cache, _COARSE):
        raise SystemExit(f"on a {cache} cache, kgen and PyTorch differ by {error:.3g} of the result")


def measure(torch: Any, cache: str, shape: Shape, every_choice: bool) -> Iterator[str]:
    layer, first = prepare(op_for(cache), {}, target="cuda"), operands(torch, shape, "cuda")
    tensors = in_pages(torch, cache, "cuda", *first)
    check_agreement(cache, out := dispatch(layer, tensors), peer(torch, *first)())
    size = 2 * tensors["paged_k_cache"].nbytes
    turns = [{name: tensor.clone() for name, tensor in tensors.items()} for _ in range(copies(size))]
    runners = {"peer": [peer(torch, *operands(torch, shape, "cuda")) for _ in range(copies(2 * first[1].nbytes))]}
    for choice in layer.candidates(tensors)[: None if every_choice else 1]:
        pinned = layer.pinned(choice)
        workspace = torch.empty(pinned.workspace_bytes(tensors), device="cuda", dtype=torch.uint8)
        runners[str(choice)] = [partial(dispatch, pinned, each, out=out, workspace=workspace) for each in turns]
    times = race(torch, runners)
    theirs, memory = times.pop("peer"), open_device(None).machine.bytes_per_us
    operations = 2 * shape.sequences * shape.heads * shape.size * shape.queries * (2 * shape.keys - shape.queries + 1)
    for name, time in times.items():
        rate = (
            f"{size / time / memory:4.0%} of memory"
            if shape.queries == 1
            else f"{operations / time / 1e6:4.0f} TFLOP/s"
        )
        yield f"attention {cache:6} {shape!s:20} {time:9.1f} us  {rate:14}  {theirs / time:5.2f}x PyTorch  [{name}]"


def rehearse(cache: str) -> Iterator[str]:
    op = op_for(cache)
    bench = Workbench(op, shape_for(op, "T=1,Pages=2,H=4,Hkv=2,D=64"), "cuda", BF16)
    choice = bench.layer.choice(bench.tensors)
    assert choice
    yield f"attention {cache:6} {bench.seconds(choice) * 1e6:9.1f} us  [{choice}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("caches", nargs="*", default=["bf16", "q8_0", "q4_0"], help="bf16, or GGUF formats")
    parser.add_argument("--every-choice", action="store_true", help="time all candidates, not only the default")
    parser.add_argument("--rehearse", action="store_true", help="one tiny shape and no peer, for the CPU model")
    options = parser.parse_args()
    torch = None if options.rehearse else importlib.import_module("torch")
    print(
        open_device(None).identity,
        f"PyTorch {torch.__version__}. Shapes are sequences x queries x keys" if torch else "",
    )
    for cache in options.caches:
        for lines in (
            [measure(torch, cache, shape, options.every_choice) for shape in SHAPES] if torch else [rehearse(cache)]
        ):
            for line in lines:
                print(line, flush=True)


if __name__ == "__main__":
    main()
