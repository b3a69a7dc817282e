"""Formats with the small floats of the MX family, and with division, for the tests of every target."""

from pathlib import Path

from kgen.spec.format import read_format

# By name: the layout, and the value.
FLOAT_FORMATS = {
    "fp6_e2m3": ("s: e5m2, q: 'e2m3[32]', g: f32 per tensor", "s * q / g"),
    "fp6_e3m2": ("s: ue8m0, q: 'e3m2[32]'", "s * q"),
    "fp8_e5m2": ("s: e2m3, t: u2, q: 'e5m2[32]', g: f16 per row", "(s * q - t) / g"),
}


def float_format(name, folder):
    layout, value = FLOAT_FORMATS[name]
    path = Path(folder, f"{name}.yaml")
    path.write_text(f"format: {name}\nweights: 32\nlayout: [{layout}]\nvalue: {value}\n")
    return read_format(path)
