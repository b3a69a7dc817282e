"""Times kgen's CUDA convolution beside PyTorch's in f16, and its streaming ops beside a copy. See docs/cuda-ops.md."""

import argparse
import importlib
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from bench_gpu import race
from gpu_peers import COLD_BYTES, Calls

from kgen.ir.attributes import read_attributes
from kgen.ir.op import REST, Op
from kgen.ops.library import load_op
from kgen.ops.reader import make_op
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.runtime.cuda.device import open_device
from kgen.runtime.prepared import Prepared
from kgen.tuning.shapes import OpShape
from kgen.tuning.workbench import Workbench, constant_names

# side, channels in and out, taps, stride and groups
CONVOLUTIONS = [
    *((224, 3, 64, 7, 2, 1), (56, 64, 64, 3, 1, 1), (14, 256, 256, 3, 1, 1)),
    *((28, 512, 128, 1, 1, 1), (56, 144, 144, 3, 1, 144)),
]
BATCHES = (1, 32)


def in_floats(kind: str, dtype: str, fusion: str) -> Op:
    tensor = {"dtype": dtype, "layout": [REST, "N"]}
    spec = {"op": f"{fusion.partition('(')[0]}_{dtype}", "kind": kind, "inputs": {"x": tensor}, "output": {"y": tensor}}
    return make_op(spec | {"fusion": fusion, "over": "N" if kind == "reduce" else None})


def streaming_cases() -> Iterator[tuple[Op, OpShape]]:
    """Each with one row or image, which is repeated until the tensors pass the cache."""
    for op in (load_op("broadcast_add_u8"), in_floats("map", "f16", "relu(x)"), in_floats("map", "f32", "gelu(x)")):
        yield op, OpShape(((REST, 1), ("N", 4096)))
    reduces = [load_op(name) for name in ("softmax_u8", "layer_norm_u8", "rms_norm_i8_dynamic")]
    for op in (*reduces, in_floats("reduce", "f32", "softmax(x)"), in_floats("reduce", "f16", "layer_norm(x, 1e-5)")):
        yield from ((op, OpShape(((REST, 1), ("N", n)))) for n in (384, 4096))
    window = (("window", 3), ("stride", 2), ("padding", 1))
    yield load_op("max_pool2d_u8"), OpShape((("B", 1), ("H", 112), ("W", 112), ("C", 64)), window)


def convolution_shape(side: int, c: int, o: int, taps: int, stride: int, groups: int) -> OpShape:
    sizes = {"B": 1, "H": side, "W": side, "C": c, "O": o, "KH": taps, "KW": taps}
    return OpShape(tuple(sizes.items()), (("stride", stride), ("padding", taps // 2), ("groups", groups)))


def layer_and_tensors(torch: Any, op: Op, shape: OpShape) -> tuple[Prepared, dict[str, Any]]:
    attributes = dict(shape.attributes)
    sizes = shape.axis_sizes | ({REST: (4096,)} if op.kind == "map" and "N" not in op.x.layout else {})
    arrays = sample_inputs(op, sizes, read_attributes(op, attributes))
    layer = prepare(op, {name: arrays.pop(name) for name in constant_names(op)}, target="cuda", **attributes)
    return layer, {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}


def repeated(tensors: dict[str, Any], times: int) -> dict[str, Any]:
    return {name: tensor.repeat(times, *[1] * (tensor.ndim - 1)) for name, tensor in tensors.items()}


def bound(torch: Any, layer: Prepared, tensors: dict[str, Any], out: Any) -> Calls:
    workspace = torch.empty(layer.workspace_bytes(tensors), device="cuda", dtype=torch.uint8)
    return [partial(dispatch, layer, tensors, out=out, workspace=workspace)]


def convolutions(torch: Any, every_choice: bool) -> Iterator[str]:
    """Tensors stay in cache where they fit, as a network's do."""
    torch.backends.cudnn.benchmark = True
    for side, c, o, taps, stride, groups in CONVOLUTIONS:
        shape = convolution_shape(side, c, o, taps, stride, groups)
        layer, one = layer_and_tensors(torch, load_op("conv2d_w8a8"), shape)
        w = torch.randn(o, c // groups, taps, taps, device="cuda").half().to(memory_format=torch.channels_last)
        for batch in BATCHES:
            tensors = repeated(one, batch)
            x, out = tensors["x"].permute(0, 3, 1, 2).half(), dispatch(layer, tensors)
            runners = {"peer": [partial(torch.conv2d, x, w, None, stride, taps // 2, 1, groups)]}
            choices = layer.candidates(tensors)[: None if every_choice else 1]
            times = race(torch, runners | {str(c): bound(torch, layer.pinned(c), tensors, out) for c in choices})  # type: ignore[arg-type]
            peer = times.pop("peer")
            for choice, time in times.items():
                what = f"{batch}x{side}x{side}x{c} -> {o}, {taps}x{taps}/{stride}, {groups} groups"
                yield f"conv2d_w8a8 {what:44} {time:8.1f} us  {peer / time:5.2f}x f16  [{choice}]"


def streams(torch: Any, every_choice: bool) -> Iterator[str]:
    for op, shape in streaming_cases():
        layer, one = layer_and_tensors(torch, op, shape)
        tensors = repeated(one, math.ceil(COLD_BYTES / sum(tensor.nbytes for tensor in one.values())))
        out = dispatch(layer, tensors)
        moved = sum(tensor.nbytes for tensor in (*tensors.values(), *(out if isinstance(out, tuple) else [out])))
        source, target = torch.zeros(2, moved // 32 * 4, device="cuda")
        choices = layer.candidates(tensors)[: None if every_choice else 1]
        runners = {str(choice): bound(torch, layer.pinned(choice), tensors, out) for choice in choices}
        times = race(torch, runners | {"copy": [partial(target.copy_, source)]})
        copy = times.pop("copy")
        for choice, time in times.items():
            size = "x".join(map(str, tensors[op.x.name].shape))
            yield f"{op.name:20} {size:20} {moved / time / 1000:6.0f} GB/s  {copy / time:4.0%} of a copy  [{choice}]"


def rehearsal() -> Iterator[str]:
    cases = [(load_op("conv2d_w8a8"), convolution_shape(6, 16, 16, 3, 1, 1)), next(streaming_cases())]
    for op, shape in cases:
        bench = Workbench(op, shape, "cuda")
        choice = bench.layer.choice(bench.tensors)
        assert choice
        yield f"{op.name:20} {shape!s:60} {bench.seconds(choice) * 1e6:8.1f} us  [{choice}]"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--every-choice", action="store_true", help="time all candidates, not only the default")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes and no peers, for the CPU model")
    options = parser.parse_args()
    torch = None if options.rehearse else importlib.import_module("torch")
    print(open_device(None).identity, f"PyTorch {torch.__version__}" if torch else "")
    parts = [part(torch, options.every_choice) for part in (convolutions, streams)] if torch else [rehearsal()]
    for lines in parts:
        for line in lines:
            print(line, flush=True)


if __name__ == "__main__":
    main()
