"""The most that this machine does on all threads: int8 operations a second, and bytes read from memory."""

import ctypes
import itertools
import os
import timeit
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import NamedTuple

from kgen.emitters.aligned import aligned_bytes
from kgen.emitters.c.isa import ISAS
from kgen.emitters.source import Source
from kgen.toolchain.binaries import binary

_CHAINS, _TURNS, _ROUNDS = 12, 2_000_000, 8
_MEMORY_BYTES = 512 << 20
_ODD_PAGES = 37 * 4096  # streams that lie a power of two apart compete for the same sets and banks
# The least that an instruction set spends on one vector of byte products; without a dot product, pairs may saturate.
_PRODUCTS = {
    "avx512vnni": r"vpdpbusd %zmm14, %zmm15, %zmm\\n",
    "avx512": r"vpmaddubsw %zmm14, %zmm15, %zmm13; vpaddw %zmm13, %zmm\\n, %zmm\\n",
    "avx2": r"vpmaddubsw %ymm14, %ymm15, %ymm13; vpaddw %ymm13, %ymm\\n, %ymm\\n",
    "avxvnni": r"{vex} vpdpbusd %ymm14, %ymm15, %ymm\\n",
    "neon": r"sdot v2\\n\\().4s, v0.16b, v1.16b",
    "i8mm": r"smmla v2\\n\\().4s, v0.16b, v1.16b",
}
_PROGRAM = """
#include <stdint.h>
typedef uint32_t vector __attribute__((vector_size(VECTOR_BYTES)));

void multiply(void) {
    for (long turn = 0; turn < TURNS; turn++) __asm__ volatile(PRODUCTS);
}

uint32_t read_all(const char *data, long bytes, long streams) {
    vector seen = {0};
    for (long share = bytes / streams, at = 0; at < share; at += 256)
        for (const char *from = data + at; from < data + bytes; from += share) {
            for (int line = 0; line < 256; line += 64) __builtin_prefetch(from + 1024 + line, 0, 2);
            for (int i = 0; i < 256 / VECTOR_BYTES; i++) seen |= ((const vector *)from)[i];
        }
    __asm__ volatile("" : "+m"(seen));
    return seen[0];
}
"""


class Limit(NamedTuple):
    """Work that runs as fast as the machine can, and how many operations or bytes it is."""

    run: Callable[[], object]
    amount: int

    def best_rate(self) -> float:
        return self.amount / min(timeit.repeat(self.run, number=1, repeat=_ROUNDS))


@cache
def limit_runners(isa: str, threads: int) -> tuple[Limit | None, Limit]:
    """For operations, or None for portable C; and for memory, in as many streams as it reads fastest."""
    size = ISAS[isa].vector_bytes
    chains = (
        range(2, 10) if ISAS[isa].architecture == "aarch64" else range(_CHAINS)
    )  # registers that a callee may overwrite
    products = f".irp n,{','.join(map(str, chains))}; {_PRODUCTS.get(isa, '')}; .endr"
    text = f'#define VECTOR_BYTES {size}\n#define TURNS {_TURNS}\n#define PRODUCTS "{products}"\n{_PROGRAM}'
    library = ctypes.CDLL(str(binary(Source("limits", "c", isa, text))))
    library.read_all.argtypes = (ctypes.c_void_p, ctypes.c_long, ctypes.c_long)
    share = _MEMORY_BYTES // threads // _ODD_PAGES * _ODD_PAGES
    memory = aligned_bytes(share * threads)
    memory[:] = 1
    cores = itertools.cycle(os.sched_getaffinity(0))  # or two threads may share one for the length of a round
    pool = ThreadPoolExecutor(threads, initializer=lambda: os.sched_setaffinity(0, {next(cores)}))

    def on_all(work: Callable[[int], object], amount: int) -> Limit:
        return Limit(lambda: list(pool.map(work, range(threads))), amount * threads)

    def read(streams: int, thread: int) -> None:
        library.read_all(memory.ctypes.data + thread * share, share, streams)

    multiplying = on_all(lambda thread: library.multiply(), 2 * size * ISAS[isa].byte_step.rows * len(chains) * _TURNS)
    reading = max((on_all(partial(read, streams), share) for streams in (1, 2, 4, 8)), key=Limit.best_rate)
    return multiplying if isa in _PRODUCTS else None, reading


def limits(isa: str, threads: int) -> tuple[float | None, float]:
    """The best rates of `limit_runners`."""
    multiplying, reading = limit_runners(isa, threads)
    return multiplying.best_rate() if multiplying else None, reading.best_rate()
