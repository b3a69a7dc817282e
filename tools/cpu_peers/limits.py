"""The most that this machine does on all threads: int8 operations a second, and bytes read from memory."""

import ctypes
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kgen.emitters.aligned import aligned_bytes
from kgen.emitters.c.isa import ISAS
from kgen.emitters.source import Source
from kgen.toolchain.binaries import binary

_CHAINS, _TURNS, _ROUNDS = 12, 2_000_000, 24
_MEMORY_BYTES = 512 << 20
# The least that an instruction set spends on one vector of byte products; without a dot product, pairs may saturate.
_PRODUCTS = {
    "avx512vnni": r"vpdpbusd %zmm14, %zmm15, %zmm\\n",
    "avx512": r"vpmaddubsw %zmm14, %zmm15, %zmm13; vpaddw %zmm13, %zmm\\n, %zmm\\n",
    "avx2": r"vpmaddubsw %ymm14, %ymm15, %ymm13; vpaddw %ymm13, %ymm\\n, %ymm\\n",
    "neon": r"sdot v2\\n\\().4s, v0.16b, v1.16b",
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
            for (int line = 0; line < 256; line += 64) __builtin_prefetch(from + 6144 + line, 0, 2);
            for (int i = 0; i < 256 / VECTOR_BYTES; i++) seen |= ((const vector *)from)[i];
        }
    __asm__ volatile("" : "+m"(seen));
    return seen[0];
}
"""


def limits(isa: str, threads: int) -> tuple[float | None, float]:
    """The first is None for portable C."""
    size = ISAS[isa].vector_bytes
    chains = range(2, 10) if isa == "neon" else range(_CHAINS)  # registers that a callee may overwrite
    products = f".irp n,{','.join(map(str, chains))}; {_PRODUCTS.get(isa, '')}; .endr"
    text = f'#define VECTOR_BYTES {size}\n#define TURNS {_TURNS}\n#define PRODUCTS "{products}"\n{_PROGRAM}'
    library = ctypes.CDLL(str(binary(Source("limits", "c", isa, text))))
    library.read_all.argtypes = (ctypes.c_void_p, ctypes.c_long, ctypes.c_long)
    share = _MEMORY_BYTES // threads // 4096 * 4096
    memory = aligned_bytes(share * threads)
    memory[:] = 1

    with ThreadPoolExecutor(threads) as pool:

        def fastest(work: Callable[[int, int], object]) -> float:
            spent = []
            for turn in range(_ROUNDS):
                start = time.perf_counter()
                list(pool.map(work, range(threads), [turn] * threads))
                spent.append(time.perf_counter() - start)
            return min(spent)

        multiplying = fastest(lambda thread, turn: library.multiply())
        start = memory.ctypes.data
        reading = fastest(lambda thread, turn: library.read_all(start + thread * share, share, 1 << turn % 4))
    operations = 2 * size * len(chains) * _TURNS * threads / multiplying
    return operations if isa in _PRODUCTS else None, memory.nbytes / reading
