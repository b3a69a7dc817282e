"""`save` and `load`.

A file holds a layer twice. The constants as `prepare` takes them, with the op's spec, are what every release and
processor can open. The packed ones only save time, and are passed over by any other code or instruction set.
"""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import kgen
from kgen.emitters.target import target_named, targets
from kgen.errors import KgenError, KgenWarning, TargetError
from kgen.ir.attributes import plain_attributes, read_attributes
from kgen.ir.blocks import checkpoint_arrays
from kgen.ir.op import Op
from kgen.ops.serialized import op_from_specs, op_specs
from kgen.runtime import api, checks
from kgen.runtime.backend import Backend, Unusable, open_backend
from kgen.runtime.layers import PackedOp
from kgen.runtime.prepared import Prepared
from kgen.runtime.tensors import to_host
from kgen.toolchain.cache import code_checksum

if TYPE_CHECKING:
    from kgen.runtime.layer_file import LayerReader

FilePath = str | os.PathLike[str]


def packing_key() -> str:
    """Changes with any of kgen's code. A file can afford that, since it also holds the constants."""
    return f"{kgen.__version__} {code_checksum(kgen)}"


def save(
    path: FilePath, op: api.OpLike, constants: Mapping[str, Any], *, target: str | None = None, **attributes: Any
) -> None:
    """Writes the layer that `prepare` makes of the same arguments, for `load`. The file is replaced at once."""
    from kgen.runtime import layer_file

    path = _path(path)
    savers = [each.name for each in targets() if each.can_save]
    if target is not None and str(target).partition(":")[0] not in savers:
        raise TargetError(f"layers are saved for {' or '.join(savers)}, not {target!r}. Any target can load one")
    layer = api.prepare(op, constants, target=target, **attributes)
    op, writer = layer.op, layer_file.Writer()
    state, arrays = layer.packed.stored()
    packing = layer_file.StoredPacking(
        key=packing_key(),
        target=layer.target,
        state=state,
        arrays={name: writer.add(array) for name, array in arrays.items()},
    )
    entries = {
        name: {key: writer.add(part) for key, part in value.items()} if isinstance(value, dict) else writer.add(value)
        for name, value in _portable(op, constants).items()
    }
    specs = op_specs(op)
    index = layer_file.Index(
        kgen=kgen.__version__,
        op=specs.op,
        format=specs.format,
        target=target or layer.target.partition(":")[0],
        attributes=plain_attributes(attributes),
        constants=entries,
        packing=packing,
        data_bytes=writer.data_bytes,
    )
    writer.write(path, index)


def load(path: FilePath, *, target: str | None = None, mmap: bool = False) -> Prepared:
    """A layer that `save` wrote, by default for the target that it was saved for.

    If it was packed by another release or for another target, it is packed again, with a warning. With `mmap`, a layer
    on the CPU runs from the mapped file, which must then not be overwritten in place.
    """
    from kgen.runtime import layer_file

    with layer_file.opened(_path(path), mmap) as reader:
        return _read_layer(reader, target)


def _read_layer(reader: "LayerReader", target: str | None) -> Prepared:
    index, packing = reader.index, reader.index.packing
    op = op_from_specs(index.op, index.format)
    backend = _backend(op, target, index.target)
    if (wanted := backend.machine) not in (packing.target, packing.target.partition(":")[0]):
        reason = f"for {packing.target}, not {wanted}"
    elif packing.key != packing_key():
        reason = f"by other code, in kgen {index.kgen}"
    else:
        arrays = {name: reader.array(name, entry) for name, entry in packing.arrays.items()}
        try:
            attributes = read_attributes(op, index.attributes)
            return Prepared(op, PackedOp.restored(backend, op, attributes, packing.state, arrays))
        except Unusable:
            reason = f"for {packing.target}, whose kernels {backend.target} lacks"
    constants = {
        name: {key: reader.array(name, part) for key, part in entry.items()}
        if isinstance(entry, dict)
        else reader.array(name, entry)
        for name, entry in index.constants.items()
    }
    layer = api.prepare(op, constants, target=wanted, **index.attributes)
    if target_named(wanted).can_save:
        warnings.warn(f"{reader.path} was packed {reason}, so it is packed again", KgenWarning, stacklevel=3)
    return layer


def _path(path: FilePath) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fspath(path):
        raise KgenError(f"expected the path of a file, not this {type(path).__name__}")
    return Path(path).expanduser()


def _portable(op: Op, given: Mapping[str, Any]) -> dict[str, Any]:
    """On the host, with tensors in a format as checkpoints lay them out."""
    slots = {slot.name for slot in op.input_slots}
    arrays: dict[str, Any] = {name: to_host(name, value) for name, value in given.items() if name in slots}
    for tensor in (tensor for tensor in op.formatted if checks.format_keys(tensor, given)):
        arrays[tensor.name] = checkpoint_arrays(tensor, *checks.host_blocks(tensor, given))
    return arrays


def _backend(op: Op, asked: str | None, saved: str) -> Backend:
    """A file that names a machine other than this one opens on the same target."""
    try:
        return open_backend(saved if asked is None else asked, None, op.name)
    except TargetError:
        if asked is not None or ":" not in saved:
            raise
        return open_backend(saved.partition(":")[0], None, op.name)
