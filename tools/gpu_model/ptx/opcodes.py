"""Finds the form of any opcode."""

import dataclasses
import functools

from ..errors import UnsupportedPtx
from . import arithmetic, cooperation, movement
from .form import Form, Modifiers

_DECODERS = arithmetic.DECODERS | movement.DECODERS | cooperation.DECODERS


@functools.cache
def decode_opcode(opcode: str) -> Form:
    modifiers = Modifiers(opcode)
    try:
        if modifiers.name not in _DECODERS:
            raise UnsupportedPtx(f"{modifiers.name} is not modelled")
        form = _DECODERS[modifiers.name](modifiers)
        if modifiers.left:
            raise UnsupportedPtx(f".{modifiers.left[0]} is not modelled")
    except UnsupportedPtx as reason:
        raise UnsupportedPtx(f"unknown opcode {opcode}: {reason}") from None
    return dataclasses.replace(form, mode=int(form.mode), space=int(form.space), flags=int(modifiers.flags))
