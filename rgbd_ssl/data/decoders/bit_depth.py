"""Colour stored in more than 8 bits: its stored values, and its white level (the value that maps to 255)."""

import io
import os
import struct
import sys
from collections.abc import Sequence
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image, ImageOps

from rgbd_ssl.data.decoders.arrays import InMemoryFile, Source
from rgbd_ssl.data.decoders.sidecars import RECORD_FILE, WHITE_LEVEL_KEY
from rgbd_ssl.errors import InputError

SENSOR_WHITE_LEVELS = (1023, 4095, 16383)
MAX_OVERSHOOT = 2
"""Resampling and highlights make float colour exceed its white level by up to this factor."""
REMEDY = f'Save the colour in 8 bits, or state the white level in {RECORD_FILE}: {{"{WHITE_LEVEL_KEY}": 4095}}'
_OPPOSITE_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class StoredColour(NamedTuple):
    values: np.ndarray
    white_level: float | None = None
    """None unless the file's header states it."""


def restore_bit_depth(source: Source, decoded: np.ndarray) -> StoredColour:
    """The values that `source` stores. `decoded` is Pillow's result, which has 8 bits of each RGB channel."""
    if os.path.splitext(source.name)[1].lower() not in (".png", ".tif", ".tiff", ".pgm", ".ppm"):
        return StoredColour(decoded)
    with io.BytesIO(source.content) if isinstance(source, InMemoryFile) else source.open("rb") as stream:
        image: Any = Image.open(stream)
        if image.format == "PPM" and decoded.dtype == np.uint16:
            arguments = image.tile[0].args
            # Pillow rescales 0..maxval to the full range, which `read_array` undoes for .pgm files.
            has_maxval = image.tile[0].codec_name != "raw" and source.name.lower().endswith(".pgm")
            return StoredColour(decoded, arguments[-1] if has_maxval else 65535)
        if image.mode in ("RGB", "RGBA") and decoded.dtype == np.uint8 and _is_16_bit_colour(image):
            decoded = decoded[..., :3].astype(np.uint16) << 8 | _read_low_bytes(image)[..., :3]
        if image.format == "PNG" and decoded.dtype == np.uint16:
            bit_count = _read_significant_bits(stream)
            if bit_count:
                return StoredColour(decoded, _get_png_white_level(decoded, bit_count))
    return StoredColour(decoded)


def _get_raw_mode(tile: Any) -> str:
    return str(tile.args[0] if isinstance(tile.args, tuple) else tile.args)


def _is_16_bit_colour(image: Any) -> bool:
    return bool(image.tile) and _get_raw_mode(image.tile[0])[:-1] in ("RGB;16", "RGBA;16", "RGBX;16")


def _read_low_bytes(image: Any) -> np.ndarray:
    """Pillow keeps each sample's high byte, so decoding with the opposite byte order gives the low one."""
    raw_mode = _get_raw_mode(image.tile[0])
    raw_mode = raw_mode[:-1] + _OPPOSITE_BYTE_ORDER[raw_mode[-1]]
    image.tile = [
        tile._replace(args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode)
        for tile in image.tile
    ]
    ImageOps.exif_transpose(image, in_place=True)
    return np.array(image)


def _read_significant_bits(stream: IO[bytes]) -> int | None:
    """From the sBIT chunk, which precedes the image data and which Pillow skips."""
    stream.seek(8)
    while len(header := stream.read(8)) == 8:
        length, chunk_type = struct.unpack(">I4s", header)
        if chunk_type == b"IDAT":
            break
        if chunk_type == b"sBIT":
            return min(16, max(stream.read(min(length, 3)), default=0))
        stream.seek(length + 4, os.SEEK_CUR)
    return None


def _get_png_white_level(values: np.ndarray, bit_count: int) -> float:
    """The PNG specification scales samples to 16 bits; some writers leave them in the low `bit_count` bits."""
    maximum = 2**bit_count - 1
    if values.max() > maximum:
        return 65535
    shift = 16 - bit_count
    unscaled = values >> shift
    is_shifted = np.array_equal(unscaled << shift, values)
    is_rescaled = np.abs(unscaled * (65535 / maximum) - values).max() <= 1
    return 65535 if is_shifted or is_rescaled else maximum


def infer_white_level(samples: Sequence[np.ndarray], name: object) -> float:
    """One white level for all `samples`, which are all floats or all integers. Raises if it is ambiguous."""
    samples = [np.nan_to_num(sample, posinf=0, neginf=0) for sample in samples]
    peak = max(float(sample.max()) for sample in samples)
    minimum = min(float(sample.min()) for sample in samples)
    is_float = samples[0].dtype.kind in "bf"
    if minimum >= -0.25 * max(peak, 1):
        if is_float and peak <= MAX_OVERSHOOT:
            return 1
        # Fractional values of a few units are ambiguous: linear radiance, or a dark 8-bit image.
        if peak <= 256 and (peak >= 32 or all((sample % 1 == 0).all() for sample in samples)):
            return 255
        if SENSOR_WHITE_LEVELS[-1] < peak <= 65535:
            return 65535
        for white_level in SENSOR_WHITE_LEVELS:
            if 0.98 * white_level <= peak <= white_level:
                return white_level
    raise InputError(
        f"The colour in {name} ranges from {minimum:g} to {peak:g}, so its white level is ambiguous. {REMEDY}."
    )


def check_white_level(values: np.ndarray, white_level: float, name: object) -> None:
    """Raise if an image exceeds the white level that was inferred from other images of its dataset."""
    peak = float(np.nan_to_num(values, posinf=0).max())
    if peak > white_level * (MAX_OVERSHOOT if values.dtype.kind == "f" else 1.01):
        raise InputError(f"{name} reaches {peak:g}, but the other frames' white level is {white_level:g}. {REMEDY}.")
