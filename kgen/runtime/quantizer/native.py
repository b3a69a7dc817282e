"""Calls the quantizer's inner loops, which are compiled on first use."""

import ctypes
from functools import cache

import numpy as np

from kgen.emitters.quantizer import lanes_of, quantizer_source
from kgen.toolchain.binaries import binary
from kgen.toolchain.cc import host_isa


@cache
def _library(isa: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(binary(quantizer_source(isa))))


def lanes() -> int:
    return lanes_of(host_isa())


def words(*items: np.ndarray | int) -> list[int]:
    """Every argument, and every member of a record, is a 64-bit word: an integer, or the address of an array."""
    return [item.ctypes.data if isinstance(item, np.ndarray) else int(item) for item in items]


def call(function: str, *arguments: np.ndarray | int) -> None:
    getattr(_library(host_isa()), function)(*map(ctypes.c_void_p, words(*arguments)))
