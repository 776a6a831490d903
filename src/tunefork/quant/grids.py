"""Types that index a grid of weights. Gathers are slow, so the grid is looked up once, as weights are packed."""

import functools

import numpy as np
from numpy.typing import NDArray

from tunefork.quant.types import IQ3_S


def expand_iq3_s(rows: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Its weights are odd numbers from -15 to 15, so 4 bits hold them exactly, in 22% more bytes.

    A block becomes its half, its eight 4-bit scales, and eight runs of nibbles as Q4_0 has them.
    """
    half, low, high, signs, scales = np.split(rows.reshape(-1, IQ3_S.block_bytes), [2, 66, 74, 106], axis=1)
    signs = np.stack([signs & 15, signs >> 4], -1).reshape(low.shape)
    quads = _iq3_s_codes()[(signs << 1 | np.unpackbits(high, 1, bitorder="little")).astype(np.uint16) << 8 | low]
    halves = quads.reshape(-1, 8, 2, 4)
    nibbles = (halves[:, :, 0] | halves[:, :, 1] << 4).reshape(len(half), -1).view(np.uint8)
    return np.hstack([half, scales, nibbles]).reshape(len(rows), -1)


@functools.cache
def _iq3_s_codes() -> NDArray[np.uint32]:
    """Four codes, a byte each, by [signs, grid entry]."""
    from gguf.quants import IQ3_S as Definition

    Definition.init_grid()
    signs = 1 - 2 * (np.arange(16)[:, None, None] >> np.arange(4) & 1)
    weights = np.asarray(Definition.grid).reshape(-1, 4) * signs
    return np.asarray((weights + 15) // 2, np.uint8).view(np.uint32).ravel()
