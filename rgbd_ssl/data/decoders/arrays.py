"""Decoding of image and array files to their stored values, without unit or range conversion."""

import io
import math
import os
import warnings
import zipfile
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np
from PIL import Image, ImageOps

from rgbd_ssl.data.decoders.lossy_masks import binarise_lossy_mask
from rgbd_ssl.errors import InputError, UnreadableFileError, get_first_line, import_extra

MAX_PIXELS = 64_000_000
PILLOW_FORMATS = ("PNG", "JPEG", "TIFF", "PPM", "BMP", "WEBP")
IMAGE_SUFFIXES = (".png", ".tif", ".tiff", ".pgm", ".pfm", ".ppm", ".bmp", ".webp", ".jpg", ".jpeg")
ARRAY_SUFFIXES = (".exr", ".npy", ".npz", ".h5", ".hdf5")


@dataclass(frozen=True)
class InMemoryFile:
    name: str
    content: bytes

    def __str__(self) -> str:
        return self.name


Source = Path | InMemoryFile


def read_array(source: Source, keys: Sequence[str], image_mode: str | None = None) -> np.ndarray:
    """An (H, W) or (H, W, C) array, with the file's EXIF orientation applied.

    `keys` are the preferred array names in a container. `image_mode` is a Pillow mode to convert 8-bit images to.
    Label maps take "stored", which keeps a palette's indices, or "stored RGB", which gives its colours; both pass a
    lossy image through `binarise_lossy_mask`.
    """
    suffix = os.path.splitext(source.name)[1].lower()
    try:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source.content) as stream:
            if suffix == ".npy":
                array = _read_npy(stream)
            elif suffix == ".npz":
                array = _read_npz(stream, keys)
            elif suffix in (".h5", ".hdf5"):
                array = _read_hdf5(stream, keys)
            elif suffix == ".exr":
                array = _read_exr(stream)
            elif suffix == ".pgm":
                array = _read_pgm(stream)
            else:
                array = _read_image(stream, image_mode)
        return normalise_image_axes(array)
    except InputError:
        raise
    except Exception as error:  # Decoders raise many unrelated types for a damaged file.
        cause = error.strerror if isinstance(error, OSError) and error.strerror else get_first_line(error)
        raise UnreadableFileError(f"Cannot read {source}: {cause}. Replace or remove the file.") from error


def normalise_image_axes(array: np.ndarray) -> np.ndarray:
    """Drop singleton axes and put channels last."""
    while array.ndim > 2 and array.shape[0] == 1:
        array = array[0]
    if array.ndim == 3 and array.shape[0] in (3, 4) and array.shape[2] > 4:
        array = array.transpose(1, 2, 0)
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if array.dtype.kind not in "buif" or array.size == 0 or array.ndim < 2 or array.shape[2:] > (4,):
        raise ValueError(f"it holds {array.dtype} of shape {array.shape}, not one image")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def check_array_size(shape: Sequence[int], item_bytes: int = 1) -> None:
    """Reject an oversized array from its header, before memory is allocated."""
    pixel_count = math.prod(sorted(shape)[-2:])
    if pixel_count > MAX_PIXELS or math.prod(shape) > 4 * MAX_PIXELS:
        dimensions = "×".join(map(str, shape))
        raise ValueError(f"its header declares {dimensions} values and the limit is {MAX_PIXELS // 10**6} megapixels")
    if item_bytes > 8:
        raise ValueError(f"its header declares {item_bytes} bytes per value and the limit is 8")


def _select_array_name(names: Iterable[str], keys: Sequence[str]) -> str:
    names = list(names)
    matches = [name for key in keys for name in names if name.lower().rsplit("/", 1)[-1] == key]
    if matches or len(names) == 1:
        return (matches or names)[0]
    raise ValueError(f"it holds the arrays {names[:8]} and none is named {keys[0]!r}")


def _open_image(stream: IO[bytes]) -> Any:
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        try:
            image = Image.open(stream, formats=PILLOW_FORMATS)
        except Image.UnidentifiedImageError:
            raise ValueError("it is empty, damaged or not an image") from None
    check_array_size(image.size)
    return image


def _is_lossy(image: Any, stream: IO[bytes]) -> bool:
    if image.format == "WEBP":
        stream.seek(0)
        return b"VP8L" not in stream.read()  # The chunk of lossless WebP.
    return image.format in ("JPEG", "MPO") or image.info.get("compression") in ("jpeg", "tiff_jpeg")


def _read_image(stream: IO[bytes], mode: str | None) -> np.ndarray:
    image = _open_image(stream)
    # Pillow keeps only the high byte of multi-channel 16-bit samples, which would quantise depth to 256 units.
    if mode is None and len(image.getbands()) > 1 and any(";16" in str(tile[3]) for tile in image.tile):
        raise ValueError("it has several 16-bit channels, and depth must be saved with one")
    ImageOps.exif_transpose(image, in_place=True)
    if mode in ("stored", "stored RGB") and _is_lossy(image, stream):
        return binarise_lossy_mask(np.array(image if image.mode == "L" else image.convert("RGB")))
    if mode in ("RGB", "stored RGB") and image.mode[0] not in "IF" and image.mode != "RGB":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    elif mode is None and image.mode == "P":
        image = image.convert("RGBA")
    array = np.array(image)
    # Pillow widens 16-bit PPM to int32.
    return array.astype(np.uint16) if image.format == "PPM" and image.mode == "I" else array


def _read_pgm(stream: IO[bytes]) -> np.ndarray:
    image = _open_image(stream)
    decoder, _, _, arguments = image.tile[0]
    array = np.array(image)
    if image.mode != "I":
        return array
    # Pillow rescales 0..maxval to 0..65535; depth needs the stored values.
    maxval = arguments[-1] if decoder != "raw" and isinstance(arguments, tuple) else 65535
    return (array * (maxval / 65535)).round().astype(np.uint16)


def read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the order is Fortran's, and the dtype. Leaves `stream` at the first value."""
    npy = np.lib.format
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    return read_header(stream)


def _read_npy(stream: IO[bytes]) -> np.ndarray:
    shape, _, dtype = read_npy_header(stream)
    check_array_size(shape, dtype.itemsize)
    stream.seek(0)
    return np.lib.format.read_array(stream, allow_pickle=False)


def _read_npz(stream: IO[bytes], keys: Sequence[str]) -> np.ndarray:
    with zipfile.ZipFile(stream) as archive:
        name = _select_array_name((member.removesuffix(".npy") for member in archive.namelist()), keys)
        with archive.open(f"{name}.npy") as member:
            return _read_npy(member)


def _read_hdf5(stream: IO[bytes], keys: Sequence[str]) -> np.ndarray:
    import h5py

    with h5py.File(stream, "r") as file:
        names: list[str] = []
        file.visit(names.append)
        image_names = (name for name in names if isinstance(file[name], h5py.Dataset) and file[name].ndim >= 2)
        dataset = file[_select_array_name(image_names, keys)]
        check_array_size(dataset.shape, dataset.dtype.itemsize)
        if dataset.external or dataset.is_virtual:
            raise ValueError("its values are stored in other files")
        return dataset[()]


def _read_exr(stream: IO[bytes]) -> np.ndarray:
    exr: Any = import_extra("OpenEXR", "exr")
    content = stream.read()
    window_min, window_max = exr.File(io.BytesIO(content), header_only=True).header()["dataWindow"]
    check_array_size([int(high) - int(low) + 1 for low, high in zip(window_min, window_max, strict=True)])
    channels = exr.File(io.BytesIO(content), separate_channels=True).channels()
    depth_channels = [name for name in channels if name.lower().split(".")[-1] in ("z", "depth")]
    if len(depth_channels) != 1 and {"R", "G", "B"} <= channels.keys():
        return np.stack([channels[name].pixels for name in "RGB"], axis=-1)
    return channels[_select_array_name(depth_channels or channels, ("z", "depth", "y"))].pixels
