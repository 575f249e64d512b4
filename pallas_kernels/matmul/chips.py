"""Each GPU's tiles."""

from collections.abc import Sequence
from typing import Any

from jax.experimental import pallas as pl

from pallas_kernels.device import Device
from pallas_kernels.matmul.mma import MmaTiles
from pallas_kernels.matmul.paired import PAIRED_ROWS, PairedTiles
from pallas_kernels.matmul.tiles import TILE_K, TILE_N, Tiles
from pallas_kernels.matmul.wgmma import WgmmaTiles

# Where paired tiles are faster.
_SHORTEST_K = 3 * TILE_K + 1  # with less than four stages, a tile's store takes longer than its product
_FEWEST_WAVES = 2  # with fewer, too many multiprocessors idle during the last
_MOST_PADDING = 1.15  # of the rows, relative to those of the usual tiles


def tiles_for(device: Device, rows: int, *fields: Any, **named: Any) -> Tiles:
    """The arguments are those of `Tiles`."""
    is_paired = PAIRED_ROWS in (rows, named.get("columns"))
    kind = PairedTiles if is_paired else WgmmaTiles if device.has_wgmma else MmaTiles
    return kind(device, rows, *fields, **named)


def rows_for(device: Device, terms: int, shape: tuple[int, int, int], k: int, usual: int) -> int:
    """`PAIRED_ROWS` for a large product, and else the `usual` ones. `shape` is its matrices, rows and columns."""
    matrices, rows, columns = shape
    row_tiles, column_tiles = pl.cdiv(rows, PAIRED_ROWS), pl.cdiv(columns, TILE_N)
    compute_bound = k >= _SHORTEST_K and column_tiles > 1
    many = matrices * row_tiles * column_tiles >= _FEWEST_WAVES * device.multiprocessors
    snug = row_tiles * PAIRED_ROWS <= _MOST_PADDING * pl.cdiv(rows, usual) * usual
    return PAIRED_ROWS if device.has_wgmma and terms == 1 and compute_bound and many and snug else usual


def rescaled_shape(
    device: Device, terms: int, shape: tuple[int, int], widths: Sequence[int], k: int
) -> tuple[int, int]:
    """The rows and columns of tiles with a `Rescale`. The matrices' columns come in parts, each of whole tiles."""
    rows = rows_for(device, terms, (*shape, sum(widths)), k, TILE_N // terms)
    narrow, wide = (sum(pl.cdiv(width, size) * size for width in widths) for size in (TILE_N, PAIRED_ROWS))
    return (TILE_N, PAIRED_ROWS) if rows == PAIRED_ROWS and wide <= _MOST_PADDING * narrow else (rows, TILE_N)
