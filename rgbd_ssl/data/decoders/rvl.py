"""RVL depth compression (Wilson, "Fast Lossless Depth Image Compression", ISS 2017)."""

import numpy as np

MAX_NIBBLES_PER_VALUE = 10


def _decode_integers(data: np.ndarray) -> np.ndarray:
    """Each nibble holds 3 bits, lowest first, and a continuation flag. Nibbles fill 32-bit words from the top."""
    ordered_bytes = data[: len(data) // 4 * 4].view("<u4").astype(">u4").view(np.uint8)
    nibbles = np.stack([ordered_bytes >> 4, ordered_bytes & 15], axis=1).ravel()
    ends = np.flatnonzero(nibbles < 8)
    lengths = np.diff(ends, prepend=-1)
    if lengths.max(initial=0) > MAX_NIBBLES_PER_VALUE:
        raise ValueError("its RVL data is damaged")
    values = nibbles[ends].astype(np.int32)
    indices = np.flatnonzero(lengths > 1)
    for distance in range(1, MAX_NIBBLES_PER_VALUE):
        values[indices] = values[indices] << 3 | nibbles[ends[indices] - distance] & 7
        indices = indices[lengths[indices] > distance + 1]
    return values


def decode_rvl(data: np.ndarray, pixel_count: int) -> np.ndarray:
    """(pixel_count,) uint16 from uint8 `data`: runs of a zero count, a non-zero count and that many zigzag deltas."""
    values = _decode_integers(data)
    view = memoryview(values)
    run_starts = []
    position = 0
    decoded_count = 0
    while decoded_count < pixel_count and position + 1 < len(view):
        run_starts.append(position)
        decoded_count += view[position] + view[position + 1]
        position += 2 + view[position + 1]
    if decoded_count != pixel_count or position > len(view):
        raise ValueError(f"its RVL data does not hold {pixel_count} pixels")
    count_indices = (np.array(run_starts)[:, None] + (0, 1)).ravel()
    is_measured = np.repeat(np.tile([False, True], len(run_starts)), values[count_indices])
    codes = np.delete(values[:position], count_indices)
    depth = np.zeros(pixel_count, np.uint16)
    depth[is_measured] = np.cumsum((codes >> 1) ^ -(codes & 1), dtype=np.int32).astype(np.uint16)
    return depth
