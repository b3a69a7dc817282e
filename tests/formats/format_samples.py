"""What the tests of formats share."""

import gguf
import numpy as np

import kgen
from kgen.spec.search import list_specs

SHIPPED = sorted(list_specs("format"))
GGUF_TYPES = sorted(kind.name for kind in gguf.quants._type_traits if kind.name != "BF16")


def write_format(folder, value, *layout, weights=32, more=""):
    """`value` is on the line after the layout and `more`."""
    path = folder / "mine.yaml"
    lines = "".join(f"  - {line}\n" for line in layout)
    path.write_text(f"format: mine\nweights: {weights}\nlayout:\n{lines}{more}value: {value}\n")
    return path


def declare(folder, value, *layout, **options):
    return kgen.load_format(write_format(folder, value, *layout, **options))


def gaussian(n, k, size=1.0, seed=0):
    return np.random.default_rng(seed).standard_normal((n, k), np.float32) * np.float32(size)


def relative_error(got, expected):
    expected = np.asarray(expected, np.float64)
    return np.linalg.norm(got - expected) / np.linalg.norm(expected)


def round_trip_error(fmt, values):
    return relative_error(fmt.dequantize(fmt.quantize(values)), values)


def write_gguf(path, tensors, **options):
    """`tensors` maps a name to an array of numbers, or to (blocks, the name of their type)."""
    writer = gguf.GGUFWriter(path, "test", **options)
    writer.add_token_list(["a", "b"])
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
