"""Colour images."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.decoders.arrays import Source, read_array
from rgbd_ssl.data.decoders.bit_depth import (
    REMEDY,
    StoredColour,
    check_white_level,
    infer_white_level,
    restore_bit_depth,
)
from rgbd_ssl.data.decoders.sidecars import find_white_level
from rgbd_ssl.errors import InputError, UnreadableFileError
from rgbd_ssl.files import PathLike

COLOUR_KEYS = ("rgb", "color", "colour", "image")


def read_colour(path: PathLike) -> Tensor:
    """(3, H, W) uint8 RGB with the EXIF orientation applied. Greyscale is replicated and alpha is dropped."""
    return decode_colour(Path(path))


def decode_colour(source: Source) -> Tensor:
    values, white_level = read_stored_colour(source)
    if values.dtype != np.uint8 and isinstance(source, Path):
        white_level = find_white_level(source.parent) or white_level
    return convert_colour_array(values, white_level, source)


def read_stored_colour(source: Source) -> StoredColour:
    values, white_level = restore_bit_depth(source, read_array(source, COLOUR_KEYS, "RGB"))
    return StoredColour(_select_rgb(values), white_level)


def _select_rgb(array: np.ndarray) -> np.ndarray:
    array = np.atleast_3d(array)
    return array[..., :3] if array.shape[2] >= 3 else array[..., :1].repeat(3, axis=2)


def convert_colour_array(array: np.ndarray, white_level: float | None = None, name: object = "the image") -> Tensor:
    """(3, H, W) uint8. Unless `array` is uint8, `white_level` maps to 255; by default it is inferred from `array`."""
    array = _select_rgb(array)
    if array.dtype != np.uint8:
        white_level = white_level or infer_white_level([array], name)
        scaled = np.nan_to_num(array.astype(np.float32)).clip(0, white_level) * (255 / white_level)
        array = scaled.round().astype(np.uint8)
    return torch.from_numpy(np.require(array, requirements=["C", "W"])).permute(2, 0, 1)


class ColourDecoder:
    """Decodes a dataset's colour files with one white level for its integer files, and one for its float files."""

    def __init__(self, root: Path, sample_paths: Sequence[Path]) -> None:
        self.root = root
        self.sample_paths = sample_paths
        self.stated_white_level = find_white_level(root)
        self._white_levels: dict[bool, float | None] = {}

    def decode_file(self, path: Path) -> Tensor:
        values, white_level = read_stored_colour(path)
        white_level = self.stated_white_level or white_level
        if values.dtype != np.uint8 and white_level is None:
            white_level = self._infer_white_level(values.dtype.kind in "bf")
            if white_level is None:
                # No sampled file has this dtype, so only its full range is consistent across such files.
                white_level = infer_white_level([values], path)
                if white_level not in (1, 65535):
                    raise InputError(f"{path} holds {values.dtype}, unlike the other frames. {REMEDY}.")
            check_white_level(values, white_level, path)
        return convert_colour_array(values, white_level)

    def _infer_white_level(self, is_float: bool) -> float | None:
        if is_float not in self._white_levels:
            samples = []
            for path in self.sample_paths:
                with suppress(UnreadableFileError):
                    values, white_level = read_stored_colour(path)
                    if values.dtype != np.uint8 and white_level is None and (values.dtype.kind in "bf") == is_float:
                        samples.append(values)
            self._white_levels[is_float] = infer_white_level(samples, self.root) if samples else None
        return self._white_levels[is_float]
