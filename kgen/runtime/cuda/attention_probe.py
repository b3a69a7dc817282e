"""Checks attention's kernels against the reference, on a few queries and keys with the caller's head sizes."""

from kgen.emitters.cuda.families import ATTENTION
from kgen.emitters.cuda.schedule.attention.candidates import chosen_tiles, dense_problem
from kgen.emitters.cuda.schedule.attention.steps import AttentionCall, attention_steps
from kgen.ir.attributes import NO_ATTRIBUTES
from kgen.ir.blocks import stored_parts
from kgen.ir.problem import Choice
from kgen.reference.compare import mismatch, poisoned
from kgen.reference.samples import sample_inputs
from kgen.runtime.cuda.device import Device
from kgen.runtime.cuda.plan import CudaPlan
from kgen.runtime.cuda.probe import run_once
from kgen.runtime.cuda.resident import Resident

_GROUP, _KV_HEADS, _KEY_TILES = 3, 2, 3


def attention_fault(device: Device, call: AttentionCall, choice: Choice) -> str | None:
    op, shape, tiles = call.problem.op, call.problem.shape, chosen_tiles(call, choice)
    page = tiles.tile_n if tiles.uses_tma else tiles.tile_n - 1
    sizes = {"B": 1, "Bounds": 2, "T": tiles.tile_m // _GROUP, "H": _GROUP * _KV_HEADS, "Hkv": _KV_HEADS}
    sizes |= {"S": _KEY_TILES * page - 1, "Page": page, "Pages": _KEY_TILES, "Entries": _KEY_TILES}
    sizes |= {"D": shape.head_size, "Dv": shape.value_size}
    shapes = {tensor.name: tuple(sizes[axis] for axis in tensor.layout) for tensor in op.tensors}
    sampled = sample_inputs(op, sizes)
    arrays = dict(sampled)
    for tensor in op.formatted:
        arrays |= stored_parts(tensor, shapes[tensor.name], arrays.pop(tensor.name))
    small = AttentionCall(dense_problem(op, sizes), call.machine)
    steps = attention_steps(small, tiles, min(choice["split"], 2))
    plan = CudaPlan(device, op, Resident(device, {}), steps, ATTENTION.by_value)
    got = run_once(device, plan, arrays, {op.output.name: poisoned(shapes[op.output.name], op.output.dtype.numpy)})
    return mismatch(op, sampled, got, NO_ATTRIBUTES, tolerance=ATTENTION.tolerance(op, call.machine))
