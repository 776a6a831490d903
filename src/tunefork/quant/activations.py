"""The form that rows take before they meet quantized weights: 8-bit codes with a scale for every 32."""

import numpy as np
from numpy.typing import NDArray

BLOCK = 32
LARGEST_CODE = 127
TINY = 1e-30  # the least scale, which keeps a block of zeros from dividing by zero


def round_activations(x: NDArray[np.float32]) -> NDArray[np.float32]:
    blocks = x.reshape(len(x), -1, BLOCK)
    scale = np.maximum(np.abs(blocks).max(-1, keepdims=True) * np.float32(1 / LARGEST_CODE), np.float32(TINY))
    rounded: NDArray[np.float32] = np.rint(blocks * (1 / scale)) * scale
    return rounded.reshape(x.shape)
