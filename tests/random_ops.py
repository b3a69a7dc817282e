"""Valid op specs, drawn freely: any kind, with any encoding on any tensor."""

import random
from typing import NamedTuple

import numpy as np

from kgen.ir.attributes import read_attributes
from kgen.ops.reader import make_op
from kgen.reference.compare import mismatch
from kgen.reference.samples import sample_inputs
from kgen.runtime import dispatch, prepare
from kgen.tuning.workbench import constant_names

# One array; several; and several with a group index. Each has blocks of 32.
FORMATS = ("q4_0", "q8_0", "iq4_nl", "mxfp4", "gptq(group=32)")
REST = "..."


class Drawn(NamedTuple):
    spec: dict
    sizes: dict
    attributes: dict


class _Draw:
    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.is_integer = rng.random() < 0.12
        self.sizes = {axis: rng.choice([1, 2, 3, 5, 7]) for axis in "ABMNHW"} | {REST: rng.choice([(), (3,), (2, 2)])}
        self.sizes |= {"K": rng.choice([9, 40]), "C": rng.choice([3, 8]), "O": 5, "KH": 2, "V": 6}
        self.attributes = {}

    def some(self, axes, chance=0.5):
        return [axis for axis in axes if self.rng.random() < chance]

    def shuffled(self, axes):
        return self.rng.sample(axes, len(axes)) if self.rng.random() < 0.3 else list(axes)

    def grid(self, layout):
        rng, per = self.rng, self.some(layout, 0.4)
        grid = {"per": per or "tensor"}
        if named := [axis for axis in layout if axis != REST]:
            choice = rng.random()
            if choice < 0.2:
                grid = {"per": rng.choice(named), "block": rng.choice([2, 4, 32])}
            elif choice < 0.4 and per:
                grid["block"] = [1 if axis == REST else rng.choice([1, 2, 3]) for axis in per]
        return grid

    def tensor(self, layout, may_have_format=True):
        rng, choice = self.rng, self.rng.random()
        if self.is_integer:
            return {"dtype": rng.choice(["u8", "i8", "i16"]), "layout": layout} | (
                {"grid": self.grid(layout)} if choice < 0.6 else {}
            )
        if choice < 0.25 and may_have_format and layout[-1:] not in ([], [REST], ["KH"]):
            self.sizes[layout[-1]] = 32 if layout[-1] != "K" else 64
            return {"format": rng.choice(FORMATS), "layout": layout}
        if choice < 0.7:
            dtype = rng.choice(["u8", "i8", "i8", "i16", "e4m3"])
            symmetric = {} if dtype == "e4m3" else {"symmetric": rng.random() < 0.5}
            return {"dtype": dtype, "layout": layout, "grid": self.grid(layout) | symmetric}
        return {"dtype": rng.choice(["f32", "f16", "bf16", "u8"]), "layout": layout}

    def output(self, layout):
        rng, choice = self.rng, self.rng.random()
        if self.is_integer:
            grid = {"grid": self.grid(layout) | {"rounding": "fixed_double"}} if choice < 0.6 else {}
            return {"dtype": "i8" if grid else "i64", "layout": layout} | grid
        if choice < 0.4:
            return {"dtype": rng.choice(["f32", "f32", "bf16", "i32"]), "layout": layout}
        dtype = rng.choice(["u8", "i8", "e4m3"])
        dynamic = {"dynamic": True, "symmetric": dtype != "u8"} if choice < 0.7 else {}
        return {"dtype": dtype, "layout": layout, "grid": self.grid(layout) | dynamic}

    def contraction(self):
        batch, summed = self.rng.choice([[], [], ["B"], [REST]]), self.rng.choice([["K"], ["K"], ["A", "K"]])
        x, w = self.shuffled([*batch, "M", *summed]), self.shuffled([*self.some(batch), "N", *summed])
        return {"x": self.tensor(x), "w": self.tensor(w)}, self.shuffled([*batch, "M", "N"]), ["acc", "acc * 2"], {}

    def convolution(self):
        self.attributes = {"padding": 1, "stride": self.rng.choice([1, 2])}
        layouts = self.rng.choice([("BHC", "BHO"), ("BCH", "BOH")])
        x, y = map(list, layouts)
        inputs = {"x": self.tensor(x), "w": self.tensor(self.shuffled(["O", "KH", "C"]))}
        return inputs, y, ["acc", "relu(acc)"], {}

    def map(self):
        if self.rng.random() < 0.5:
            x = self.shuffled([*self.some([REST]), "M", "K"])
            return {"x": self.tensor(x)}, self.shuffled(x), ["x", "x * x"], {}
        ids = self.rng.choice([[REST], ["M"], ["M", "K"]])
        table = self.shuffled([*self.some(["A"], 0.3), "V", "K"])
        inputs = {"x": self.tensor(table), "ids": {"dtype": "i32", "layout": ids, "indexes": "V"}}
        return inputs, list(dict.fromkeys([*ids, *(axis for axis in table if axis != "V")])), ["x", "abs(x)"], {}

    def reduce(self):
        x, over = self.shuffled([*self.some([REST]), "M", "A", "K"]), self.rng.choice([["K"], ["A", "K"]])
        if self.is_integer or self.rng.random() < 0.4:
            return {"x": self.tensor(x)}, [a for a in x if a not in over], ["amax(x)", "sum(x)"], {"over": over}
        return {"x": self.tensor(x)}, self.shuffled(x), ["rms_norm(x, 0.5)", "x * 3"], {"over": over}

    def pool(self):
        self.attributes = {"window": 2, "padding": 1}
        return {"x": self.tensor(self.shuffled(list("BHC")))}, list("BHC"), ["amax(x)", "sum(x)"], {"over": "H"}

    def drawn(self):
        rng = self.rng
        kind = rng.choice(["contraction", "contraction", "convolution", "map", "map", "reduce", "pool"])
        inputs, layout, fusions, more = getattr(self, kind)()
        is_spatial = kind in ("convolution", "pool")
        if rng.random() < 0.5:
            axes = self.shuffled(self.some(layout, 0.7))
            inputs["e"] = self.tensor(axes, may_have_format=not (is_spatial and axes[-1:] == ["H"]))
            fusions[0] += " + e"
        x = inputs["x"]
        if x.get("dtype") == "f32":
            x["dtype"] = ["f32", "bf16"]
        if "w" in inputs and x.get("dtype") in ("f16", ["f32", "bf16"]) and rng.random() < 0.5:
            x["compute"] = "i8"
        names = ["y", "z"][: 1 + (rng.random() < 0.25)]
        spec = {"op": "drawn", "kind": kind, "inputs": dict(rng.sample(list(inputs.items()), len(inputs)))}
        spec |= {
            "output": {name: self.output(layout) for name in names},
            "fusion": dict(zip(names, fusions, strict=False)),
        }
        return Drawn(spec | more | ({"arithmetic": "integer"} if self.is_integer else {}), self.sizes, self.attributes)


def random_op(seed):
    return _Draw(seed).drawn()


def check_drawn(seed, target):
    """Runs the op, with any of its constants given with the call, and judges it by the reference of the whole op."""
    spec, sizes, settings = random_op(seed)
    op, rng = make_op(spec), random.Random(seed)
    attributes = read_attributes(op, settings)
    arrays = sample_inputs(op, sizes, attributes, seed)
    names = constant_names(op) if rng.random() < 0.7 else set()
    layer = prepare(op, {name: arrays[name] for name in names}, target=target, **settings)
    results = dispatch(layer, {name: array for name, array in arrays.items() if name not in names})
    results = results if isinstance(results, tuple) else (results,)
    got = {slot.name: np.asarray(y) for slot, y in zip(op.output_slots, results, strict=True)}
    tolerance = max(layer.backend.tolerance(loaded, loaded.op) for loaded in layer.layers)
    fault = mismatch(op, arrays, got, attributes, tolerance=tolerance)
    assert fault is None, f"{fault}\n{spec}\n{sizes}"
