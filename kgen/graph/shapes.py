"""A model's input shapes, as users type them."""

import re
from collections.abc import Iterator, Mapping, Sequence

from kgen.errors import TensorError
from kgen.graph.feeds import fits
from kgen.graph.ports import Port
from kgen.ir.dims import Shape, Symbolic
from kgen.spec.document import suggest

_RANGE = re.compile(r"(?P<name>[^\s,;=]+\s*)=\s*(?P<least>[0-9]{0,18})\s*\.\.\s*(?P<most>[0-9]{1,18})")
_EXAMPLE = "such as x=1,3,224,224 or batch=8"


def input_shapes(ports: Mapping[str, Port], texts: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """A text gives an input's shape or a named dimension. A first axis that none of them settles is a batch of 1."""
    symbols = {str(size) for port in ports.values() for size in port.shape or () if not isinstance(size, int)}
    given: dict[str, tuple[int, ...]] = {}
    sizes: dict[str, int] = {}
    for name, numbers in (pair for text in texts for pair in _pairs(text, ports)):
        if name in ports:
            if not fits(ports[name], numbers):
                raise TensorError(f"{name!r} is {ports[name]}, which the shape {list(numbers)} does not fit")
            is_new = given.setdefault(name, numbers) == numbers
        elif name in symbols and len(numbers) == 1:
            is_new = sizes.setdefault(name, numbers[0]) == numbers[0]
        elif name in symbols:
            raise TensorError(f"{name!r} is one dimension, and takes one number")
        else:
            raise TensorError(f"the model has no input or dimension {name!r}. {suggest(name, [*ports, *symbols])}")
        if not is_new:
            raise TensorError(f"{name!r} is given two shapes; a model takes one at a time")
    for name, shape in given.items():
        for size, number in zip(ports[name].shape or (), shape, strict=False):
            sizes.setdefault(str(size), number)
    return {name: given[name] if name in given else _completed(name, port, sizes) for name, port in ports.items()}


def _pairs(text: str, ports: Mapping[str, Port]) -> Iterator[tuple[str, tuple[int, ...]]]:
    if "=" not in text and len(ports) == 1:
        text = f"{next(iter(ports))}={text}"
    is_whole = text.rpartition("=")[0] in ports
    for part in [text] if is_whole else re.split(r"(?<=[\d\])])\s*[,;\s]\s*(?=[^\d\s,;=][^,;=]*=)", text):
        name, equals, listed = part.rpartition("=")
        words = re.split(r"\s*[,xX\u00d7]\s*|\s+", listed.strip(" ()[],")) if listed.strip(" ()[]") else []
        if not equals or not all(re.fullmatch("[0-9]{1,18}", word) for word in words):
            raise TensorError(f"cannot read the shape {text[:200]!r}; expected one {_EXAMPLE}")
        yield name if name in ports else name.strip(), tuple(map(int, words))


def _completed(name: str, port: Port, sizes: Mapping[str, int]) -> tuple[int, ...]:
    shape = [size if isinstance(size, int) else sizes.get(str(size)) for size in port.shape or ()]
    if port.shape is None or None in shape[1:]:
        raise TensorError(f"{name!r} is {port}, which leaves its shape open. Give it with --shape, {_EXAMPLE}")
    return tuple(1 if size is None else size for size in shape)


def open_shapes(ports: Mapping[str, Port], texts: Sequence[str]) -> tuple[dict[str, Shape], dict[str, range]]:
    """As `input_shapes`, but a named dimension may have a range, as in seq=1..512, and then stays a symbol."""
    ranges: dict[str, range] = {}

    def greatest(found: re.Match[str]) -> str:
        name, values = found["name"].strip(), range(int(found["least"] or 1), int(found["most"]) + 1)
        if not any(isinstance(size, Symbolic) and size.name == name for p in ports.values() for size in p.shape or ()):
            raise TensorError(f"a range is for one of the model's named dimensions, and {name!r} is none")
        if not values or ranges.setdefault(name, values) != values:
            raise TensorError(f"{name!r} needs one range, from its least size to its greatest")
        return f"{found['name']}={values[-1]}"

    shapes = input_shapes(ports, [_RANGE.sub(greatest, text) for text in texts])
    pairs = {name: zip(ports[name].shape or shape, shape, strict=True) for name, shape in shapes.items()}
    return {name: tuple(own if str(own) in ranges else n for own, n in sizes) for name, sizes in pairs.items()}, ranges
