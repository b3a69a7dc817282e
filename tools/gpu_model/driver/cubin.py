"""Reads what only the assembler knows about a kernel."""

import io
import struct
from dataclasses import dataclass

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from ..codes import Status
from ..errors import CallError

_SIZED_FORMAT = 4  # of a record in .nv.info, whose other formats hold their value in the header
_FIELDS = {0x2F: "registers", 0x11: "frame_bytes"}


@dataclass
class Resources:
    registers: int = 0
    frame_bytes: int = 0


def read_resources(cubin: bytes) -> dict[str, Resources]:
    try:
        elf = ELFFile(io.BytesIO(cubin))
        sections: dict = {section.name: section for section in elf.iter_sections()}
        records = sections[".nv.info"].data() if ".nv.info" in sections else b""
    except ELFError as error:
        raise CallError(Status.INVALID_IMAGE, f"the file is not a cubin: {error}") from None
    found: dict[str, Resources] = {}
    position = 0
    while position < len(records):
        record_format, attribute, size = struct.unpack_from("<BBH", records, position)
        if record_format == _SIZED_FORMAT and attribute in _FIELDS:
            symbol, value = struct.unpack_from("<II", records, position + 4)
            name = sections[".symtab"].get_symbol(symbol).name
            setattr(found.setdefault(name, Resources()), _FIELDS[attribute], value)
        position += 4 + (size if record_format == _SIZED_FORMAT else 0)
    return found
