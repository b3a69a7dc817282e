"""Draws random weight formats from the whole grammar. Every one of them reduces to the normal form."""

import math
import random
from pathlib import Path

import yaml

BLOCKS = [32, 32, 64, 64, 128, 256, 16, 48, 96, 8, 24, 40, 12, 20, 6, 30, 7, 15, 33, 100]
FLOATS = ["f16", "f16", "f16", "f32", "bf16", "e4m3", "ue4m3", "ue8m0"]
FLOAT_BITS = {"f16": 16, "f32": 32, "bf16": 16, "e4m3": 8, "ue4m3": 8, "ue8m0": 8, "e2m1": 4}
# Names that generated code must not trip over.
NAMES = ["a", "b", "d", "e", "k", "m", "n", "q", "s", "t", "u", "v", "z", "int", "float", "row", "acc", "code", "half"]


def draw_format(seed, folder):
    """Writes `random_SEED.yaml` in `folder`, and returns its path."""
    spec = _Drawing(random.Random(seed)).spec(f"random_{seed}")
    path = Path(folder) / f"{spec['format']}.yaml"
    path.write_text(yaml.safe_dump(spec, sort_keys=False, width=200))
    return path


class _Drawing:
    def __init__(self, rng):
        self.rng = rng
        self.weights = rng.choice(BLOCKS)
        self.split = self.weights % 8 == 0 and rng.random() < 0.3
        self.names = rng.sample(NAMES, len(NAMES))
        self.lines = []  # of the block: names, type, bits, and whether it must start on a byte
        self.row_lines = []
        self.tables = {}
        self.lets = {}

    def spec(self, name):
        value = self.value()
        self.rng.shuffle(self.lines)
        layout, position = [], 0
        for names, kind, bits, aligned in [*self.lines, (None, None, 0, True)]:
            if aligned and position % 8 and not self.split:
                layout.append({f"padding{position}": f"u{-position % 8}"})
                position += -position % 8
            if names:
                layout.append({names: kind})
            position += bits
        if self.split and max(bits for _, _, bits, _ in self.lines) % 8:
            layout.insert(0, {"unused": f"u16[{self.weights}]"})
        layout = self.row_lines + layout if self.rng.random() < 0.5 else layout + self.row_lines
        spec = {"format": name, "weights": self.weights, "storage": "split" if self.split else None, "layout": layout}
        spec |= {"tables": self.tables, "let": self.lets, "value": value}
        return {key: entry for key, entry in spec.items() if entry}

    def value(self):
        rng = self.rng
        divisors = [n for n in range(1, self.weights // 2 + 1) if self.weights % n == 0]
        usual = [n for n in divisors if self.weights // n % 16 == 0]
        groups = rng.choice(usual if usual and rng.random() < 0.7 else divisors)
        scale = self.scale(groups)
        code, middle = self.code()
        match rng.choice(["none", "none", "none", "zero", "float", "scaled", "two"]):
            case "zero":
                return f"{scale} * ({code} - {self.integer(groups, max(1, middle.bit_length()), 'u')})"
            case "float":
                return f"{scale} * {code} {rng.choice('+-')} {self.float(rng.choice([1, groups]))}"
            case "scaled":
                return f"{scale} * {code} - {self.float(1)} * {self.sub_scale(groups)}"
            case "two":
                return f"{scale} * {code} + {self.float(groups)} - 0.25 * {self.per_row()}"
        return f"{scale} * {code}"

    def scale(self, groups):
        match self.rng.choice(["flat", "flat", "two", "two", "three", "row", "row and float", "row and integer"]):
            case "flat":
                return self.float(groups)
            case "two":
                return f"{self.float(1)} * {self.sub_scale(groups)}"
            case "three":
                middle = self.rng.choice([n for n in range(1, groups + 1) if groups % n == 0])
                return f"{self.float(1, 'f16')} * ({self.integer(middle, 2, 'u')} + 1) * {self.sub_scale(groups)}"
            case "row":
                return self.per_row()
            case "row and float":
                return f"{self.per_row()} * {self.float(groups, self.rng.choice(['ue4m3', 'e4m3', 'ue8m0']))}"
        return f"{self.per_row()} * {self.sub_scale(groups)}"

    def sub_scale(self, groups):
        bits = self.rng.randint(2, 8)
        match self.rng.choice(["plain", "signed", "biased", "odd", "table", "fragments", "wide"]):
            case "signed":
                return self.integer(groups, bits, "i")
            case "biased":
                return f"({self.integer(groups, bits, 'u')} - {1 << bits - 1})"
            case "odd":
                return f"(2 * {self.integer(groups, min(bits, 5), 'u')} + 1)"
            case "table":
                return f"{self.table([1, 1.5, 2.25, 3.5, 5, 8, 12, 20])}[{self.integer(groups, 3, 'u')}]"
            case "fragments":
                low, high = self.names.pop(), self.names.pop()
                self.lines.append((f"{low}, {high}", f"(u3, u2)[{groups}]", 5 * groups, False))
                return self.let(f"{low} + 8 * {high} - 16")
            case "wide":
                return self.integer(groups, self.rng.choice([9, 12]), "u")
        return self.integer(groups, bits, "u")

    def code(self):
        """A per-weight expression, and the middle of its range."""
        rng, count, bits = self.rng, self.weights, self.rng.randint(1, 8)
        half = 1 << bits - 1
        kinds = ["unsigned", "biased", "signed", "planes", "magnitude", "int table", "float table", "e2m1", "trit"]
        match rng.choice([*kinds, "biased", "vector", "midrise", "concat"]):
            case "biased":
                return f"({self.integer(count, bits, 'u')} - {half})", 1
            case "signed":
                return self.integer(count, bits, "i"), 1
            case "planes" if bits > 1:
                low = rng.randint(1, bits - 1)
                lo, hi = self.integer(count, low, "u"), self.integer(count, bits - low, "u")
                return self.let(f"{1 << low} * {hi} + {lo} - {half}"), 1
            case "magnitude" if bits > 1:
                return f"(1 - 2 * {self.integer(count, 1, 'u')}) * {self.integer(count, bits - 1, 'u')}", 1
            case "int table":
                return f"{self.table(rng.sample(range(-128, 128), 2 * half))}[{self.integer(count, bits, 'u')}]", 1
            case "float table":
                levels = [round(rng.gauss(0, 2), 3) for _ in range(2 * half)]
                return f"{self.table(levels)}[{self.integer(count, bits, 'u')}]", 1
            case "e2m1":
                return self.field("e2m1", count, 4), 1
            case "trit":
                name = self.names.pop()
                self.lines.append((name, f"trit[{count}]", 8 * math.ceil(count / 5), True))
                return f"({name} - 1)", 1
            case "vector" if count % 4 == 0:
                rows = [[rng.choice([-5, -3, -1, 1, 3, 5]) for _ in range(4)] for _ in range(64)]
                return f"{self.table(rows)}[{self.integer(count // 4, 6, 'u')}]", 1
            case "midrise":
                return f"({self.integer(count, bits, 'u')} - {half - 0.5})", 1
            case "concat":
                first = rng.randint(1, count - 1)
                return f"concat({self.integer(first, bits, 'u')}, {self.integer(count - first, bits, 'u')})", half
        return self.integer(count, bits, "u"), half

    def field(self, kind, count, bits):
        name, text = self.names.pop(), f"{kind}[{count}]" if count > 1 else kind
        stripes = [s for s in range(1, count) if bits in (1, 2, 4) and count * bits % (8 * s) == 0]
        striped = bool(stripes) and self.rng.random() < 0.5
        self.lines.append(
            (name, f"{text} stripe {self.rng.choice(stripes)}" if striped else text, count * bits, striped)
        )
        return name

    def integer(self, count, bits, sign):
        return self.field(f"{sign}{bits}", count, bits)

    def float(self, count, kind=None):
        kind = kind or self.rng.choice(FLOATS)
        return self.field(kind, count, FLOAT_BITS[kind])

    def per_row(self):
        name = self.names.pop()
        self.row_lines.append({name: f"{self.rng.choice(['f32', 'f16'])} per {self.rng.choice(['row', 'tensor'])}"})
        return name

    def table(self, entries):
        name = f"table{len(self.tables)}"
        self.tables[name] = entries
        return name

    def let(self, text):
        name = f"let{len(self.lets)}"
        self.lets[name] = text
        return name
