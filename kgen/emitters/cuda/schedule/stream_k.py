"""Stream-K: how resident blocks divide a GEMM whose tiles do not fill a whole number of waves."""

from typing import NamedTuple

from kgen.emitters.cuda.schedule.format_tiles import WgmmaWeightsTiles
from kgen.emitters.cuda.schedule.launches import ceil_div
from kgen.emitters.cuda.schedule.problem import DenseCall


class StreamK(NamedTuple):
    """A worker is a cluster of blocks, or a single block. Its tile is as wide as all of theirs."""

    tiles_m: int
    tiles_n: int
    weight_tiles: int  # along K
    shared_tiles: int  # those that fill no whole wave
    sharers: int  # the workers among which the weight tiles of those tiles are divided evenly
    workers: int

    @property
    def splits_tiles(self) -> bool:
        return self.sharers > self.shared_tiles

    @property
    def waves(self) -> int:
        """Of whole tiles."""
        return ceil_div(self.tiles_m * self.tiles_n - self.shared_tiles, self.workers)


def can_share(workers: int, weight_tiles: int) -> bool:
    """The kernel counts in 32 bits."""
    return workers**2 * weight_tiles < 2**32


def stream_k(problem: DenseCall, tiles: WgmmaWeightsTiles, split: int) -> StreamK:
    """Each shared tile gets `split` workers, or as many as there are. With experts the kernel works this out."""
    (_, n, k), most = problem.shape, problem.machine.multiprocessors // tiles.cluster
    tiles_m, tiles_n = problem.usual_tiles(tiles.tile_m), ceil_div(n, tiles.tile_n * tiles.cluster)
    weight_tiles, count = tiles.layout.weight_tiles(k), tiles_m * tiles_n
    shared = count % most if can_share(most, weight_tiles) else 0
    sharers = min(most, shared * min(split, weight_tiles))
    return StreamK(tiles_m, tiles_n, weight_tiles, shared, sharers, max(sharers, min(most, count)))
