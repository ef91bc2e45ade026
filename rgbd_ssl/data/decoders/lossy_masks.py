"""Label maps saved with lossy compression, which preserves no class index."""

import numpy as np

LOSSY_LABEL = -(1 << 24)
"""Fills a label map that cannot be recovered. Segmentation rejects it; pretraining ignores labels."""
BLOCK_SIZE = 8
MAX_FLAT_ERROR = 8
MAX_RINGING_ERROR = 48


def binarise_lossy_mask(array: np.ndarray) -> np.ndarray:
    """(H, W) values of 0 and 255 if `array` is a compressed black and white image, and otherwise LOSSY_LABEL."""
    channels = np.atleast_3d(array)[..., :3]
    grey = channels[..., 0]
    mask = np.where(grey < 128, np.uint8(0), np.uint8(255))
    is_grey = all(
        np.abs(channel.astype(np.int32) - grey).max() <= MAX_RINGING_ERROR for channel in channels.transpose(2, 0, 1)
    )
    if is_grey and _is_binary(grey, mask):
        return mask
    return np.full(grey.shape, LOSSY_LABEL, np.int32)


def _is_binary(grey: np.ndarray, mask: np.ndarray) -> bool:
    # Ringing alternates in sign from pixel to pixel, whereas a third grey level covers an area.
    if _erode(np.abs(grey.astype(np.int32) - mask) > MAX_RINGING_ERROR).any():
        return False
    # Away from edges, every block of one level decodes to one value. Indices such as 0, 1 and 2 give several.
    minima = _reduce_blocks(np.minimum, grey)
    maxima = _reduce_blocks(np.maximum, grey)
    for level, is_uniform in ((0, maxima < 128), (255, minima >= 128)):
        is_interior = _erode(is_uniform)
        values = np.union1d(minima[is_interior], maxima[is_interior]).tolist()
        if len(values) > 1 or any(abs(value - level) > MAX_FLAT_ERROR for value in values):
            return False
    return True


def _reduce_blocks(operation: np.ufunc, array: np.ndarray) -> np.ndarray:
    for axis in (1, 0):
        array = operation.reduceat(array, np.arange(0, array.shape[axis], BLOCK_SIZE), axis)
    return array


def _erode(mask: np.ndarray) -> np.ndarray:
    """Binary erosion with a 3×3 kernel."""
    padded = np.pad(mask, 1, mode="edge")
    rows = padded[:-2] & padded[1:-1] & padded[2:]
    return rows[:, :-2] & rows[:, 1:-1] & rows[:, 2:]
