"""Draws single nodes from the schemas of ONNX and ONNX Runtime: an opset, types, attributes, inputs and awkward values.

The schemas say which attributes and inputs there are. The tables here say only what values make sense for each, so an
attribute that a new schema adds is a KeyError until it has an entry.
"""

from collections import defaultdict
from functools import cache

import ml_dtypes
import numpy as np
from graph_kit import Net
from onnx import TensorProto, defs, helper, numpy_helper
from onnxruntime.capi import _pybind_state

from kgen.graph.onnx.reader import OLDEST_OPSET

MICROSOFT = "com.microsoft"
TYPES = {
    f"tensor({name})": np.dtype(helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name.upper())))
    for name in ("float", "float16", "bfloat16", "bool", "int8", "uint8", "int16", "uint16", "int32", "int64")
}
CODE_TYPES = {
    f"tensor({name})": np.dtype(helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name.upper())))
    for name in ("int4", "uint4", "float8e4m3fn", "float8e5m2")
}
HALVES = (np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16))


@cache
def schemas():
    """By domain and op, each from the oldest to the newest."""
    found = defaultdict(list)
    ours = [s for s in _pybind_state.get_all_operator_schema() if s.domain or not defs.has(s.name)]
    for schema in sorted([*defs.get_all_schemas_with_history(), *ours], key=lambda schema: schema.since_version):
        if not schema.deprecated:
            found[schema.domain, schema.name].append(schema)
    return found


def is_float(dtype):
    return "float" in dtype.name


class Draw:
    def __init__(self, domain, op, seed):
        self.domain, self.op, self.rng = domain, op, np.random.default_rng([seed, *op.encode()])
        versions = schemas()[domain, op]
        versions = versions[max(sum(schema.since_version <= OLDEST_OPSET for schema in versions) - 1, 0) :]
        self.schema = versions[-1 - seed % len(versions)]
        self.opset = max(self.schema.since_version, OLDEST_OPSET) if defs.has(op) and not domain else 21
        known = TYPES | CODE_TYPES if op in ("QuantizeLinear", "DequantizeLinear", "GatherBlockQuantized") else TYPES
        self.types = {}
        for constraint in self.schema.type_constraints:
            options = [known[name] for name in constraint.allowed_type_strs if name in known]
            self.types[constraint.type_param_str] = self.pick(*options, *filter(is_float, options))
        least, most = RANKS.get(op.removeprefix("QLinear").removesuffix("Integer"), (1, 4))
        self.shape = [self.pick(1, 2, 3, 4, 6, 9) for _ in range(self.rng.integers(least, most + 1))]
        self.rank = len(self.shape)
        self.attributes = {}
        for name, attribute in sorted(self.schema.attributes.items()):
            if attribute.required or self.rng.random() < 0.6:
                self.attributes[name] = ATTRIBUTES[name](self)
        self.is_symbolic, self.has_live_floats = seed % 3 == 1, seed % 4 == 2
        self.outputs = self.pick(1, len(self.schema.outputs))
        self.kept = ()  # the optional inputs that a recipe does not let go
        recipe = next((recipe for ops, recipe in RECIPES if op in ops), elementwise)
        self.inputs = recipe(self)
        formal = self.schema.inputs
        for index, part in enumerate(formal[: len(self.inputs)]):
            if part.option.name == "Optional" and index not in self.kept and self.rng.random() < 0.3:
                self.inputs[index] = None
        if formal and formal[-1].option.name != "Variadic":
            del self.inputs[len(formal) :]
        self.attributes = {name: value for name, value in self.attributes.items() if name in self.schema.attributes}

    def __repr__(self):
        inputs = [x if x is None or x.size > 8 or x.dtype.kind == "V" else x.tolist() for x in self.inputs]
        inputs = [f"{x.dtype}{list(x.shape)}" if isinstance(x, np.ndarray) else x for x in inputs]
        return f"{self.op}-{self.opset} of {self.inputs[0].dtype if inputs else ''} {inputs}, {self.attributes}"

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def dtype(self, index):
        formal = self.schema.inputs[min(index, len(self.schema.inputs) - 1)]
        name = getattr(formal, "type_str", None) or formal.typeStr
        return self.types.get(name) or TYPES[name]

    def axis(self):
        return int(self.rng.integers(-self.rank if self.opset >= 11 else 0, self.rank))

    def axes(self):
        axes = self.rng.permutation(self.rank)[: self.rng.integers(1, self.rank + 1)]
        return [int(axis - self.rank * (self.opset >= 11) * self.pick(0, 1)) for axis in axes]

    def spatial(self, *options, times=1):
        return [self.pick(*options) for _ in range(times * (self.rank - 2))]

    def part(self, shape=None):
        """A shape that broadcasts to the first input's."""
        shape = self.shape if shape is None else shape
        return [self.pick(1, size, size) for size in shape[self.rng.integers(len(shape) + 1) :]]

    def tame(self, index, shape=None, size=1):
        dtype, shape = self.dtype(index), self.shape if shape is None else shape
        if is_float(dtype):
            return np.asarray(self.rng.normal(size=shape) * size).astype(dtype)
        low, high = (0, 1) if dtype == np.bool_ else (ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max)
        return np.asarray(self.rng.integers(max(low, -11), min(high, 11), shape, endpoint=True)).astype(dtype)

    def large(self, index, shape=None):
        """Floats whose squares float16 cannot hold."""
        return self.tame(index, shape, self.pick(1, 1, 300, 1e-4))

    def awkward(self, index, shape=None, specials=(0, 0.5, -2.5, 1, -1, 6e4, -6e4, np.inf, -np.inf, np.nan)):
        x = self.large(index, shape)
        if is_float(x.dtype):
            chosen = self.rng.random(x.shape) < self.pick(0, 0.2, 1)
            x[chosen] = self.rng.choice(self.rng.choice(specials, self.pick(1, 9)), chosen.sum())
        return x

    def codes(self, index, shape=(), dtype=None):
        dtype = dtype or self.dtype(index)
        if is_float(dtype):
            return np.asarray(self.rng.normal(size=shape) * 9).astype(dtype)
        limits = ml_dtypes.iinfo(dtype)
        return np.asarray(self.rng.integers(limits.min, limits.max, shape, endpoint=True)).astype(dtype)

    def scale(self, index, shape=(), size=0.05):
        return np.asarray(self.rng.uniform(size / 2, size * 2, shape)).astype(self.dtype(index))

    def model(self, in_float32=False, opset=None):
        """The model and its feed. An oracle gets float32 in place of narrower floats, so it rounds only its result."""
        net, names = Net(opset or self.opset), []
        for index, x in enumerate(self.inputs):
            x = x.astype(np.float32) if in_float32 and x is not None and x.dtype in HALVES else x
            is_live = index == 0 and self.op not in CONSTANT_FIRST
            is_live |= index == 1 and (self.op in LIVE_SECOND or self.op == "GatherBlockQuantized")
            is_live |= self.has_live_floats and x is not None and is_float(x.dtype) and self.op not in FLOAT_SETTINGS
            shape = self.is_symbolic and [f"x{index}_{axis}" for axis in range(np.ndim(x))]
            names.append(net.input(x, f"x{index}", shape) if is_live and x is not None else x)
        while names and names[-1] is None and not self.domain:  # some contrib kernels abort on a short list
            names.pop()
        made = getattr(net, self.op)(*names, outputs=self.outputs, domain=self.domain, **self.attributes)
        return net.model(*([made] if self.outputs == 1 else made)), net.feed


def flag(draw):
    return draw.pick(0, 1)


def choice(*options):
    return lambda draw: draw.pick(*options)


MODES = {"Pad": ("constant", "reflect", "edge", "wrap"), "Resize": ("nearest", "nearest", "linear", "cubic")}
MODES |= {"Upsample": ("nearest", "linear"), "DepthToSpace": ("DCR", "CRD"), "SpaceToDepth": ("DCR", "CRD")}
MODES |= {"GridSample": ("nearest", "linear", "cubic"), "RoiAlign": ("avg", "max")}
MODES |= {"TensorScatter": ("linear", "circular")}
TRANSFORMS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric")
ATTRIBUTES = {
    **dict.fromkeys(("keepdims", "select_last_index", "count_include_pad", "ceil_mode", "reverse", "exclusive"), flag),
    **dict.fromkeys(("transA", "transB", "detect_negative", "detect_positive", "storage_order", "fmod", "upper"), flag),
    **dict.fromkeys(("noop_with_empty_axes", "allowzero", "exclude_outside", "antialias", "saturate", "spatial"), flag),
    **dict.fromkeys(("channels_last", "seed"), flag),
    **dict.fromkeys(("training_mode", "weight_prepacked"), choice(0, 0, 0, 1)),
    **dict.fromkeys(("alpha", "beta", "gamma"), choice(0.3, 1.0, 2.0, -1.5)),
    **dict.fromkeys(("momentum", "ratio", "value_float", "extrapolation_value"), choice(0.25, 0.9)),
    **dict.fromkeys(("axis", "quantize_axis", "gather_axis"), Draw.axis),
    **dict.fromkeys(("start", "end", "value_int"), choice(-9, -1, 0, 1, 2, 9)),
    **dict.fromkeys(("strides", "dilations", "kernel_shape"), lambda draw: draw.spatial(1, 2, 3)),
    **{"direction": choice("LEFT", "RIGHT"), "size": choice(1, 3, 5), "bias": choice(1.0, 2.5), "k": choice(-1, 0, 2)},
    **{"dtype": choice(TensorProto.FLOAT, TensorProto.INT64), "time_axis": flag, "batch_axis": flag},
    **{
        "align_corners": flag,
        "padding_mode": choice("zeros", "border", "reflection"),
        "spatial_scale": choice(0.5, 1.0),
    },
    **dict.fromkeys(("output_height", "output_width"), choice(1, 2, 5)),
    "sampling_ratio": choice(0, 1, 3),
    **dict.fromkeys(("largest", "center_point_box"), flag),
    **{
        "sorted": choice(1),
        "reduction": lambda draw: draw.pick("none", "add", "mul", *("min", "max") * (draw.opset > 17)),
    },
    **dict.fromkeys(("transBatchA", "transBatchB", "mask_index_type"), flag),
    **dict.fromkeys(("activation_alpha", "activation_beta", "activation_gamma", "activation_params"), choice(0.25)),
    "activation": choice("Relu"),
    "precision": choice(0, TensorProto.FLOAT),
    **{"min": choice(-1.0, 0.5), "max": choice(0.25, 6.0), "epsilon": choice(1e-12, 1e-3), "p": choice(1, 2)},
    **{"axes": Draw.axes, "perm": lambda draw: draw.rng.permutation(draw.rank).tolist()},
    **{"group": choice(1, 2, 3), "num_groups": choice(1, 3), "blocksize": choice(1, 2, 3), "bits": choice(2, 4, 8)},
    **{"opset": choice(11, 13), "accuracy_level": choice(0, 1, 2, 3), "block_size": choice(0, 16, 32)},
    **{"stash_type": choice(1, 1, 1, 11), "round_mode": choice("up", "nearest"), "batch_dims": choice(0, 1)},
    **{"cubic_coeff_a": choice(-0.5, -0.75), "approximate": choice("none", "tanh")},
    **{"value_floats": choice([0.5, 2.0]), "value_ints": choice([3, 4]), "value": choice(1.5)},
    **{"value_string": choice("text"), "value_strings": choice(["text"])},
    "sparse_value": choice(
        helper.make_sparse_tensor(*map(numpy_helper.from_array, (np.float32([1]), np.int64([0]))), [2])
    ),
    "pads": lambda draw: draw.spatial(0, 1, 2, times=2),
    "output_padding": lambda draw: draw.spatial(0, 0, 1),
    "mode": lambda draw: draw.pick(*MODES[draw.op]),
    "to": lambda draw: helper.np_dtype_to_tensor_dtype(draw.pick(*TYPES.values())),
    "auto_pad": choice("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"),
    "nearest_mode": choice("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"),
    "coordinate_transformation_mode": choice(*TRANSFORMS, "tf_half_pixel_for_nn", "tf_crop_and_resize"),
    "keep_aspect_ratio_policy": choice("stretch", "not_larger", "not_smaller"),
    "equation": choice("...ij,...jk", "bij,bjk->ki", "bii,bij->j", "aij,bjk,ckl->il", "...ii->...i", "bij,bij->"),
    # A recipe fits these to its inputs.
    **dict.fromkeys(("K", "N", "starts", "ends", "scales", "split", "num_outputs"), choice(1)),
    **dict.fromkeys(("output_shape", "output_dtype"), choice(1)),
}
RANKS = dict.fromkeys(("Conv", "ConvTranspose", "MaxPool", "AveragePool", "InstanceNormalization"), (3, 5))
RANKS |= {
    "LpPool": (3, 5),
    "GlobalLpPool": (3, 5),
    "LRN": (4, 4),
    "FusedConv": (3, 5),
    "TensorScatter": (3, 4),
    "MaxUnpool": (3, 5),
    "GridSample": (4, 5),
    "RoiAlign": (4, 4),
    "EyeLike": (2, 2),
    "ReverseSequence": (2, 4),
}
RANKS |= dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool"), (3, 5))
RANKS |= dict.fromkeys(
    ("Trilu", "BatchNormalization", "GroupNormalization", "GatherND", "GatherBlockQuantized"), (2, 4)
)
RANKS |= dict.fromkeys(("DepthToSpace", "SpaceToDepth", "MeanVarianceNormalization", "Resize", "Upsample"), (4, 4))
CONSTANT_FIRST = ("Range", "ConstantOfShape", "GatherBlockQuantized", "QLinearConcat")
RANKS |= dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), (2, 3))
LIVE_SECOND = (
    "Scatter",
    "ScatterElements",
    "ScatterND",
    "NonMaxSuppression",
    "Compress",
    "Add",
    "Div",
    "Mod",
    "Max",
    "Less",
    "Where",
    "Gather",
    "GatherElements",
    "GatherND",
    "MatMul",
    "Einsum",
)
FLOAT_SETTINGS = ("Range", "Resize", "Upsample", "MatMulBnb4", "QMoE")  # floats that decide a shape, or are packed
RECIPES = []


def recipe(ops):
    def register(function):
        RECIPES.append((ops.split(), function))
        return function

    return register


def elementwise(draw):
    count = draw.pick(1, 2, 3) if draw.schema.inputs[0].option.name == "Variadic" else len(draw.schema.inputs)
    return [draw.awkward(index, draw.part() if index and draw.opset > 7 else None) for index in range(count)]


@recipe("Div Mod")
def division(draw):
    a, b = elementwise(draw)
    return [a, b if is_float(b.dtype) else np.where(b == 0, 3, b).astype(b.dtype)]


@recipe("Pow")
def power(draw):
    y = draw.tame(1, draw.part())
    return [draw.awkward(0), draw.pick(y, np.asarray(np.abs(y.astype(int)) % 4, y.dtype))]


@recipe("Cast CastLike")
def cast(draw):
    return [draw.tame(0, size=30) if draw.dtype(0).kind in "iub" else abs(draw.tame(0, size=30)), draw.tame(1, ())]


@recipe("Clip")
def clip(draw):
    x = draw.tame(0) if draw.dtype(0) in HALVES else draw.awkward(0)  # an infinity becomes the type's own limit
    return [x, draw.tame(1, ()), draw.tame(2, ())]


@recipe("Dropout")
def dropout(draw):
    draw.outputs = draw.outputs if draw.opset >= 12 else 1  # the mask was undefined at first
    return [draw.awkward(0), np.float32(0.5), np.bool_(False)]


@recipe("ArgMax ArgMin ReduceMax ReduceMin ReduceSum ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSum")
@recipe("ReduceLogSumExp Softmax LogSoftmax LpNormalization GlobalAveragePool GlobalMaxPool GlobalLpPool Hardmax")
def reduction(draw):
    specials = (0, 300, -300) if draw.op.endswith(("Max", "Min", "MaxPool", "max")) else (0, 300, -np.inf, np.inf)
    return [draw.awkward(0, specials=specials), np.int64(draw.pick(draw.axes(), draw.axes(), []))]


@recipe("ReduceProd")
def product(draw):
    x = draw.tame(0)
    return [(x / 4 + 1 if is_float(x.dtype) else x % 2 * 2 - 1).astype(x.dtype), np.int64(draw.axes())]


@recipe("CumSum")
def running_sum(draw):
    axis = draw.axis()
    draw.shape[axis] = draw.pick(1, 8, 9, 64, 77, 600)
    return [draw.awkward(0, specials=(0, 1, np.inf)), np.asarray(axis, draw.dtype(1))]


@recipe("CumProd")
def running_product(draw):
    axis = draw.axis()
    draw.shape[axis] = draw.pick(1, 8, 9, 64, 77)
    return [product(draw)[0], np.asarray(axis, draw.dtype(1))]


@recipe("BitShift")
def shift(draw):
    return [draw.codes(0, draw.shape), draw.tame(1, draw.part())]


@recipe("BitCast")
def bitcast(draw):
    x = draw.tame(0)
    alike = [dtype for dtype in TYPES.values() if dtype.itemsize == x.itemsize and dtype.kind in "iu"]
    draw.attributes["to"] = helper.np_dtype_to_tensor_dtype(draw.pick(*alike))
    return [x.astype(f"i{x.itemsize}") if x.dtype in HALVES else x]


@recipe("LRN")
def local_response(draw):
    draw.attributes = {name: abs(value) for name, value in draw.attributes.items()}
    return [draw.large(0)]


@recipe("OneHot")
def one_hot(draw):
    indices = draw.tame(0, size=4).astype(np.int64)
    return [indices if draw.opset >= 11 else abs(indices), np.int64(draw.pick(1, 5, [7])), np.float32([-1, 3])]


@recipe("ReverseSequence")
def reverse_sequence(draw):
    time = draw.attributes["time_axis"] = flag(draw)
    draw.attributes["batch_axis"] = 1 - time
    return [draw.awkward(0), draw.rng.integers(1, draw.shape[time] + 1, draw.shape[1 - time])]


@recipe("GridSample")
def grid_sample(draw):
    mode = draw.attributes.get("mode")
    if mode == "cubic" or draw.opset < 20 or draw.domain:  # these have two dimensions
        draw.shape, draw.rank = draw.shape[:4], 4
    if mode in ("linear", "cubic") and (draw.opset < 20 or draw.domain):
        draw.attributes["mode"] = f"bi{mode}"
    draw.shape[2:] = [size + 1 for size in draw.shape[2:]]
    draw.types = dict.fromkeys(draw.types, np.dtype(np.float32))
    return [draw.tame(0), draw.tame(1, [draw.shape[0], *draw.spatial(1, 4), draw.rank - 2], draw.pick(0.5, 3))]


@recipe("RoiAlign")
def roi_align(draw):
    if "coordinate_transformation_mode" in draw.attributes:
        draw.attributes["coordinate_transformation_mode"] = draw.pick("half_pixel", "output_half_pixel")
    corners = draw.rng.uniform(-3, 8, (draw.pick(1, 5), 2))
    regions = np.hstack([corners, corners + draw.rng.uniform(0.1, 9, corners.shape)]).astype(draw.dtype(1))
    return [draw.tame(0), regions, draw.rng.integers(0, draw.shape[0], len(regions))]


@recipe("Scatter ScatterElements ScatterND")
def scatter(draw):
    may_repeat = draw.attributes.get("reduction", "none") != "none"
    if draw.op == "ScatterND":
        depth = draw.rng.integers(1, draw.rank + 1)
        rows = draw.rng.permutation(list(np.ndindex(*draw.shape[:depth])))[:5]
        indices = rows[draw.rng.integers(len(rows), size=(3, 2))] if may_repeat else rows
        shape = [*indices.shape[:-1], *draw.shape[depth:]]
    else:
        axis = draw.attributes.get("axis", 0)
        indices = draw.rng.random(draw.shape).argsort(axis)[tuple(slice(draw.pick(1, 9)) for _ in draw.shape)]
        indices, shape = (indices // 2 if may_repeat else indices) - draw.pick(0, draw.shape[axis]), indices.shape
    return [draw.tame(0), indices.astype(draw.dtype(1)), (draw.tame(2, shape) % 3).astype(draw.dtype(0))]


@recipe("TensorScatter")
def tensor_scatter(draw):
    axis = draw.attributes["axis"] = draw.pick(1, -2)
    update = draw.tame(1)
    draw.shape[axis] += 3
    return [
        draw.tame(0),
        update,
        draw.rng.integers(0, 4 + 9 * (draw.attributes.get("mode") == "circular"), draw.shape[0]),
    ]


@recipe("MaxUnpool")
def unpool(draw):
    draw.attributes.pop("pads", None)
    x = draw.tame(0)
    return [x, draw.rng.permutation(x.size).reshape(x.shape)]


@recipe("TopK")
def top_k(draw):
    draw.outputs, k = 2, int(draw.rng.integers(1, draw.shape[draw.attributes.get("axis", -1)] + 1))
    draw.attributes["k"] = k
    return [draw.tame(0), np.int64([k])]


@recipe("NonZero Compress")
def masked(draw):
    length = draw.shape[draw.attributes["axis"]] if "axis" in draw.attributes else np.prod(draw.shape)
    x = draw.tame(0)
    return [x * (draw.rng.random(x.shape) < draw.pick(0, 0.5, 1)), draw.rng.random(length) < draw.pick(0, 0.5, 1)]


@recipe("NonMaxSuppression")
def suppression(draw):
    images, classes, count = draw.pick(1, 2), draw.pick(1, 3), draw.pick(1, 40, 90)
    scores = np.float32(draw.rng.integers(0, 50, (images, classes, count)) / 50)
    limits = np.int64([draw.pick(0, 1, 6, 2**63 - 1)]), np.float32([draw.pick(0, 0.2, 0.6)])
    draw.kept = (2,)
    return [np.float32(draw.rng.random((images, count, 4))), scores, *limits, np.float32([draw.pick(0, 0.7, 2)])]


@recipe("SkipLayerNormalization SkipSimplifiedLayerNormalization")
def skip_norm(draw):
    draw.shape[-1] += 4
    draw.outputs, draw.types = 1, dict.fromkeys(draw.types, draw.dtype(0))
    return [draw.tame(0), draw.tame(1), *(draw.tame(2, draw.shape[-1:]) for _ in range(3))]


@recipe("FusedConv FusedGemm")
def activated(draw):
    draw.types = dict.fromkeys(draw.types, np.dtype(np.float32))
    draw.attributes["activation"] = draw.pick("Relu", "Tanh", "LeakyRelu", "HardSigmoid")
    draw.attributes |= {"activation_alpha": 0.25, "activation_beta": 0.75, "activation_params": [0.25, 0.75]}
    draw.attributes.pop("activation_gamma", None)
    if draw.op == "FusedConv":
        draw.attributes["activation_params"] = [0.25, 0.75][: 1 + (draw.attributes["activation"] != "LeakyRelu")]
        return convolution(draw)
    draw.op = "Gemm"
    inputs, draw.op = gemm(draw), "FusedGemm"
    return inputs


@recipe("FusedMatMul TransposeMatMul")
def transposed_matmul(draw):
    shapes = {"A": [2, 5, 3, 4], "B": [2, 5, 4, 6]}
    for side, shape in shapes.items():
        if draw.attributes.get(f"trans{side}"):
            shape[2:] = shape[:1:-1]
        if draw.attributes.get(f"transBatch{side}"):
            shape.insert(0, shape.pop(2))
    return [draw.tame(0, shape) for shape in shapes.values()]


@recipe("EmbedLayerNormalization QEmbedLayerNormalization")
def embeddings(draw):
    ids, segments, positions = (np.int32(draw.rng.integers(count, size=(2, 5))) for count in (9, 2, 7))
    mask, shapes = np.int32(np.arange(5) < [[3], [5]]), ([9, 8], [7, 8], [2, 8], [8], [8])
    draw.kept, draw.outputs = (1, 4, 10, 15), 2
    if draw.op == "EmbedLayerNormalization":
        return [ids, segments, *(draw.tame(2, shape) for shape in shapes), mask, positions]
    grids = [*(np.float32(0.02 * n) for n in range(1, 6)), *(draw.codes(2) for _ in shapes)]
    return [ids, segments, *(draw.codes(2, shape) for shape in shapes), mask, *grids]


@recipe("Trilu")
def triangle(draw):
    return [draw.awkward(0), np.int64(draw.pick(-20, -1, 0, 2))]


@recipe("BatchNormalization InstanceNormalization GroupNormalization MeanVarianceNormalization")
def channel_norm(draw):
    draw.shape = [size + 4 for size in draw.shape]  # the oracles lose the variance of few values to rounding
    draw.shape[1] *= draw.attributes.get("num_groups", 1)
    shape = draw.shape[1 : 2 if draw.attributes.get("spatial", 1) else None]
    draw.outputs = 3 if draw.attributes.get("training_mode") else 1
    return [draw.large(0), *(draw.tame(index, shape) for index in (1, 2, 3)), abs(draw.large(4, shape))]


@recipe("LayerNormalization RMSNormalization SimplifiedLayerNormalization")
def layer_norm(draw):
    shape = draw.shape[draw.attributes.get("axis", -1) :]
    return [draw.large(0), draw.tame(1, shape).astype(draw.dtype(0)), draw.tame(0, shape)]


@recipe("BiasGelu FastGelu")
def biased(draw):
    return [draw.large(0), draw.tame(1, draw.shape[-1:])]


def windowed(draw):
    """Fits the attributes of a window together, and gives its shape."""
    attributes = draw.attributes
    window = attributes.get("kernel_shape") or draw.spatial(1, 2, 3)
    draw.shape[2:] = draw.spatial(7, 8, 9)
    if attributes.get("auto_pad", "NOTSET") != "NOTSET":
        for name in ("pads", "dilations", "ceil_mode"):  # ONNX Runtime refuses these with it, or departs from ONNX
            attributes.pop(name, None)
        attributes["strides"] = np.minimum(attributes.get("strides", 1), window).tolist()
    if "pads" in attributes:
        attributes["pads"] = np.minimum(attributes["pads"], np.array(window * 2) - 1).tolist()
    return window


@recipe("MaxPool AveragePool LpPool")
def pool(draw):
    windowed(draw)
    return [draw.tame(0, size=draw.pick(1, 9000))]


@recipe("Conv ConvTranspose ConvInteger QLinearConv")
def convolution(draw):
    window, groups = windowed(draw), draw.attributes.get("group", 1)
    depth, count = draw.pick(1, 3), groups * 2
    draw.shape[:2] = draw.pick(1, 2), depth * groups
    shape, per = [count, depth, *window], draw.pick((), (count,))
    if draw.op == "ConvInteger":
        return [draw.codes(0, draw.shape), draw.codes(1, shape) // 4, draw.codes(2), draw.codes(3) // 4]
    if draw.op == "QLinearConv":
        draw.types |= {"T3": draw.dtype(0), "T2": draw.pick(draw.dtype(0), np.dtype(np.int8))}
        w = draw.codes(3, shape) // 4, draw.scale(4, per), np.full(per, draw.codes(5) // 4)
        return [*coded(draw, 0, draw.shape), *w, draw.scale(6, size=1), draw.codes(7), draw.tame(8, [count]) * 99]
    if draw.op == "ConvTranspose":
        shape, steps = [depth * groups, 2, *window], np.array(draw.attributes.get("strides", [1] * len(window)))
        if "output_padding" in draw.attributes:
            draw.attributes["output_padding"] = np.minimum(draw.attributes["output_padding"], steps - 1).tolist()
        if "output_shape" in draw.attributes:
            draw.attributes["output_shape"] = ((np.array(draw.shape[2:]) - 1) * steps + draw.pick(0, 1)).tolist()
    return [draw.tame(0), draw.tame(1, shape), draw.tame(2, [count])]


def matrices(draw):
    rows, depth, count = (draw.pick(1, 3, 4) for _ in range(3))
    batch = draw.shape[:-2]
    return [*batch, rows, depth], [*draw.pick([], batch), depth, count]


@recipe("MatMul")
def matmul(draw):
    a, b = matrices(draw)
    return [draw.tame(0, draw.pick(a, a, a[-1:])), draw.tame(1, draw.pick(b, draw.part(b[:-2]) + b[-2:], b[-2:-1]))]


@recipe("Gemm QGemm")
def gemm(draw):
    a, b = (shape[-2:] for shape in matrices(draw))
    bias, per = draw.part([a[0], b[1]]), draw.pick((), b[1:])
    a, b = (shape[:: -1 if draw.attributes.get(f"trans{side}") else 1] for shape, side in ((a, "A"), (b, "B")))
    if draw.op == "Gemm":
        return [draw.tame(0, a, draw.pick(1, 200)), draw.tame(1, b, draw.pick(1, 200)), draw.tame(2, bias)]
    w = draw.codes(3, b) // 4, draw.scale(4, per), draw.codes(5, per) // 4
    grid = draw.pick([], [draw.scale(7, size=1), draw.codes(8, dtype=draw.dtype(0))])
    draw.kept = (7, 8)
    return [*coded(draw, 0, a), *w, draw.tame(6, bias) * 99, *grid]


@recipe("Einsum")
def einsum(draw):
    terms = draw.attributes["equation"].partition("->")[0].split(",")
    return [draw.tame(0, [draw.pick(1, 2), 3, 3], draw.pick(1, 30)) for _ in terms]


def coded(draw, index, shape, dtype=None):
    codes = draw.codes(index, shape, dtype)
    return [codes, np.float32(draw.rng.uniform(0.02, 0.1)), draw.codes(index, (), codes.dtype)]


@recipe("MatMulInteger QLinearMatMul MatMulIntegerToFloat DynamicQuantizeMatMul")
def quantized_matmul(draw):
    a, b = matrices(draw)
    per, bias = draw.pick((), b[-1:], [*b[:-2], 1, b[-1]]), np.float32(draw.rng.normal(size=b[-1]))
    if draw.op == "QLinearMatMul":
        x, w = (draw.codes(0, a), draw.scale(1), draw.codes(2)), (draw.codes(3, b) // 4, draw.scale(4, per))
        return [*x, *w, draw.codes(5, per) // 4, draw.scale(6, size=0.5), draw.codes(7)]
    w, zero = draw.codes(1, b) // 4, draw.codes(1, per) // 4
    bias = None if len(per) == 1 and len(b) > 2 else bias  # ONNX Runtime would scale it too, as below
    if draw.op == "MatMulInteger":
        return [draw.codes(0, a), w, draw.codes(2), zero]
    if draw.op == "DynamicQuantizeMatMul":
        return [draw.tame(0, a), w, draw.scale(2, per), zero, bias]
    scale = draw.scale(2, draw.pick((), [1], b[-1:], [a[-2], 1], [*a[:-1], 1]))
    bias = bias.astype(scale.dtype) if bias is not None and scale.shape in ((), (1,)) else None
    return [draw.codes(0, a), w, scale, draw.scale(3, per), draw.codes(4), zero, bias]


@recipe("QLinearAdd QLinearMul QLinearSigmoid QLinearLeakyRelu QLinearWhere QLinearConcat QLinearSoftmax")
@recipe("QLinearAveragePool QLinearGlobalAveragePool")
def on_codes(draw):
    dtype = draw.pick(np.dtype(np.uint8), np.dtype(np.int8))
    if draw.op == "QLinearAveragePool":
        windowed(draw)
        draw.shape[1] = 7
        draw.attributes.pop("ceil_mode" if draw.attributes.get("count_include_pad") else "", None)
    x, other, (_, *grid) = (coded(draw, 0, shape, dtype) for shape in (draw.shape, draw.part(), ()))
    match draw.op:
        case "QLinearAdd" | "QLinearMul":
            return [*x, *other, *grid]
        case "QLinearWhere":
            return [draw.tame(0), *x, *other, *grid]
        case "QLinearConcat":
            return [*grid, *x, *coded(draw, 0, draw.shape, dtype)]
        case "QLinearSoftmax":
            return [*x, np.float32(1 / 256), dtype.type(np.iinfo(dtype).min)]
    return [*x, *grid]


@recipe("QuantizeLinear DequantizeLinear")
def quantization(draw):
    attributes, shape = draw.attributes, draw.shape
    axis = attributes.get("axis", 1) if "axis" in draw.schema.attributes else draw.rank
    per = draw.pick((), shape[axis:][:1])
    if attributes.get("block_size") and axis < draw.rank:
        attributes["block_size"], per = 4, list(shape)
        per[axis] = -(-per[axis] // 4)
    # A power of two, so that the type in which the quotient is rounded does not matter.
    scale = np.asarray(2.0 ** draw.rng.integers(-4 * is_float(draw.dtype(1)), 2, per)).astype(draw.dtype(1))
    zero = draw.codes(2, per)
    zero = np.zeros_like(zero) if is_float(zero.dtype) or zero.itemsize == 4 else zero
    if draw.op == "DequantizeLinear":
        if "output_dtype" in attributes:
            attributes["output_dtype"] = draw.pick(TensorProto.FLOAT, TensorProto.FLOAT16)
        return [draw.codes(0, shape), scale, zero]
    if "output_dtype" in attributes:
        attributes["output_dtype"] = helper.np_dtype_to_tensor_dtype(zero.dtype)
    x = draw.awkward(0, specials=(0.5, 1.5, -2.5, 400, -400))
    return [x, scale.astype(x.dtype) if is_float(x.dtype) else scale, zero]


@recipe("DynamicQuantizeLinear")
def dynamic(draw):
    draw.outputs = 3
    return [draw.awkward(0, specials=(0, 1, -300))]


@recipe("MatMulNBits")
def matmul_nbits(draw):
    depth, count, block, bits = draw.pick(32, 64, 70), 3, draw.pick(16, 32), draw.attributes.get("bits", 4)
    draw.attributes |= {"K": depth, "N": count, "block_size": block}
    blocks = -(-depth // block)
    scale = draw.scale(2, draw.pick([count, blocks], [count * blocks]))
    packed = draw.codes(1, [count, -(-blocks * bits // 8)])
    zero = draw.pick(packed, draw.rng.uniform(0, 3, scale.shape).astype(scale.dtype)) if bits == 4 else packed
    groups = draw.pick(None, np.int32(draw.rng.permutation(depth) // block)) if depth < 70 and bits == 4 else None
    zero = None if groups is not None and zero is packed else zero  # ONNX Runtime misreads the two together
    codes = draw.codes(1, [draw.pick(count, count, count, 0), blocks, block * bits // 8])
    return [draw.tame(0, [*draw.shape[:-1], depth]), codes, scale, zero, groups, draw.tame(5, [count])]


@recipe("GatherBlockQuantized")
def gather_blocks(draw):
    attributes, dtype = draw.attributes, draw.dtype(0)
    axis, block, bits = attributes.get("quantize_axis", 1), attributes.get("block_size", 128), attributes.get("bits", 4)
    draw.shape[axis] = draw.pick(32, 48, 200)
    per = [draw.pick(1, n) if is_float(dtype) else n for n in draw.shape]
    per[axis] = -(-draw.shape[axis] // block) if block else 1
    packing = 8 // bits if dtype == np.uint8 else 1
    codes, zero = (draw.codes(0, [*shape[:-1], -(-shape[-1] // packing)]) for shape in (draw.shape, per))
    ids = np.asarray(draw.rng.integers(-1, draw.shape[attributes.get("gather_axis", 0)], (2, 2)), draw.dtype(1))
    return [codes, ids, draw.scale(2, per), None if is_float(dtype) else zero]


@recipe("Resize Upsample")
def resize(draw):
    attributes, is_old = draw.attributes, draw.opset < 11
    draw.shape = [draw.pick(1, 2), 2, draw.pick(1, 5, 7, 30), draw.pick(10, 14, 100)]
    scales = [draw.pick(1.2, 1.5, 2, 7 / 3, *([] if draw.op == "Upsample" else [1 / 3, 0.5, 0.7, 0.8])) for _ in "hw"]
    scales[0] = max(scales[0], 1 / draw.shape[2])
    sizes, region = [draw.pick(1, 3, 9, 46), draw.pick(6, 37, 224)], [[0.1, -0.2], [0.8, 1.1]]
    if "axes" in attributes:
        attributes["axes"] = [2, 3] if "keep_aspect_ratio_policy" in attributes else [-2, -1]
    else:
        scales, sizes, region = [1, 1, *scales], draw.shape[:2] + sizes, [[0, 0, *region[0]], [1, 1, *region[1]]]
        attributes.pop("keep_aspect_ratio_policy", None)
    mode = attributes.get("mode", "nearest")
    if mode == "nearest":
        attributes.pop("antialias", None)
    if mode != "cubic" and not attributes.get("antialias"):
        attributes.pop("exclude_outside", None)
    attributes["scales"] = list(map(float, scales))
    # The types that ONNX Runtime has. ONNX's reference takes coordinates in float64, and so other pixels at a tie.
    draw.types = dict.fromkeys(draw.types, draw.pick(*map(np.dtype, ("f4", "f4", "f2", "u1"))))
    x = draw.tame(0, size=draw.pick(1, 9000))
    if is_old:
        return [x, np.float32(scales)]
    given = draw.pick([np.float32(scales)], [np.float32([]), np.int64(sizes)])
    return [x, np.float32(region).ravel(), *given]


@recipe("Gather GatherElements GatherND")
def gather(draw):
    size, batch = draw.shape[draw.attributes.get("axis", 0)], draw.attributes.get("batch_dims", 0)
    shape = {"Gather": draw.part(), "GatherElements": [draw.pick(1, n) for n in draw.shape]}.get(draw.op)
    if shape is None:
        size = np.array(draw.shape[batch : draw.rng.integers(batch, draw.rank) + 1])
        shape = [*draw.shape[:batch], 2, len(size)]
    return [draw.awkward(0), np.asarray(draw.rng.integers(-size, size, shape), draw.dtype(1))]


@recipe("Constant ConstantOfShape")
def constant(draw):
    if "value" in draw.attributes:
        draw.attributes["value"] = numpy_helper.from_array(np.ones(1, draw.pick(np.float32, np.int8, np.bool_)))
    if draw.op == "Constant" and draw.attributes:
        draw.attributes = dict([draw.pick(*draw.attributes.items())])
    return [] if draw.op == "Constant" else [np.int64(draw.shape)]


@recipe("Range")
def counting(draw):
    ends = draw.pick((0.1, 1.1, 0.25), (9, -3, -2), (0, 3000, 7), (3, 1, 1), (0.3, 2.4, 0.3))
    return [np.asarray(end if is_float(draw.dtype(0)) else np.ceil(end)).astype(draw.dtype(0)) for end in ends]


@recipe("Reshape Expand Tile Squeeze Unsqueeze")
def shaping(draw):
    if draw.op == "Squeeze":
        axes = draw.attributes.get("axes") or draw.axes()
        draw.shape = [1 if {axis, axis - draw.rank} & {*axes} else size for axis, size in enumerate(draw.shape)]
        return [draw.awkward(0), np.int64(axes)]
    operand = {
        "Reshape": draw.pick([-1], [0, -1], draw.shape[::-1]),
        "Expand": [2, *(draw.pick(1, size) if size > 1 else 3 for size in draw.shape)],
        "Tile": [draw.pick(0, 1, 1, 2, 3) for _ in draw.shape],
        "Unsqueeze": draw.axes(),
    }
    return [draw.awkward(0), np.int64(operand[draw.op])]


@recipe("Concat")
def concat(draw):
    return [draw.awkward(0) for _ in range(draw.pick(1, 2, 3))]


@recipe("Split")
def split(draw):
    draw.outputs, size = 3, draw.pick(6, 8)
    draw.shape[draw.attributes.get("axis", 0)] = size
    for name in {"split", "num_outputs"} & draw.attributes.keys():
        draw.attributes[name] = [1, 0, size - 1] if name == "split" else 3
    return [draw.awkward(0), None if "num_outputs" in draw.attributes else np.int64([2, size - 3, 1])]


@recipe("Slice")
def slices(draw):
    axes = draw.attributes.get("axes") or draw.axes()
    starts, ends = ([draw.pick(-99, -2, -1, 0, 1, 3, 99) for _ in axes] for _ in "se")
    draw.attributes |= {"starts": starts, "ends": ends}
    steps, index = [draw.pick(-2, -1, 1, 2) for _ in axes], draw.pick(np.int32, np.int64)
    return [draw.awkward(0), *(np.asarray(part, index) for part in (starts, ends, axes, steps))]


@recipe("Pad")
def pad(draw):
    axes = draw.pick(None, np.int64(draw.axes())) if draw.opset >= 18 else None
    draw.shape = [size + 3 for size in draw.shape]
    draw.attributes["pads"] = [draw.pick(-1, 0, 1, 1) for _ in range(2 * (draw.rank if axes is None else len(axes)))]
    return [draw.awkward(0), np.int64(draw.attributes["pads"]), draw.tame(2, ()), axes]


@recipe("DepthToSpace SpaceToDepth")
def blocks(draw):
    draw.shape = [2, 36, 2, 3] if draw.op == "DepthToSpace" else [2, 2, 6, 12]
    return [draw.awkward(0)]
