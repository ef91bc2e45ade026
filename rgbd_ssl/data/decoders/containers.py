"""The arrays of an .npz or HDF5 file, read one frame at a time."""

import math
import shutil
import tempfile
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rgbd_ssl.data.decoders.archives import get_file_key, open_archive
from rgbd_ssl.data.decoders.arrays import check_array_size, read_npy_header
from rgbd_ssl.errors import UnreadableFileError, get_first_line

CONTAINER_SUFFIXES = (".npz", ".h5", ".hdf5")
MAX_UNPACKED_ARRAYS = 6
_unpack_lock = threading.Lock()


class ArrayHeader(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class ContainerIndex(NamedTuple):
    headers: dict[str, ArrayHeader]
    attributes: dict[str, Any]
    """HDF5 attributes, by the path of their group or dataset and their name."""


@contextmanager
def _translate_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The libraries raise many unrelated types for a damaged file.
        raise UnreadableFileError(
            f"Cannot read {path}: {get_first_line(error)}. Replace or remove the file."
        ) from error


def index_container(path: Path) -> ContainerIndex:
    """Read the headers of the arrays, but none of their values."""
    with _translate_errors(path):
        if path.suffix.lower() != ".npz":
            return _index_hdf5(path)
        archive = open_archive(path)
        headers = {}
        for name in archive.namelist():
            if name.endswith(".npy"):
                with archive.open(name) as stream:
                    shape, _, dtype = read_npy_header(stream)
                if not dtype.hasobject:  # It would need unpickling.
                    headers[name.removesuffix(".npy")] = ArrayHeader(shape, dtype)
        return ContainerIndex(headers, {})


def _index_hdf5(path: Path) -> ContainerIndex:
    import h5py

    index = ContainerIndex({}, {})

    def add_item(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and item.shape is not None and not item.external and not item.is_virtual:
            index.headers[name] = ArrayHeader(item.shape, item.dtype)
        index.attributes.update({f"{name}/{key}".lstrip("/"): value for key, value in item.attrs.items()})

    with h5py.File(path, "r") as file:
        add_item("", file)
        file.visititems(add_item)
    return index


def read_container_array(path: Path, name: str, index: int | None = None) -> np.ndarray:
    """The array `name`, or its element `index` along the first axis. Encoded images are returned as uint8 bytes."""
    with _translate_errors(path):
        if path.suffix.lower() == ".npz":
            return _read_npz_array(path, f"{name}.npy", index)
        import h5py

        # Opened per frame, because an HDF5 handle does not survive a fork.
        with h5py.File(path, "r") as file:
            dataset = file[name]
            item_shape = dataset.shape[index is not None :]
            _check_item_size(item_shape, dataset.dtype)
            values = dataset[() if index is None else index]
        return (
            np.frombuffer(values, np.uint8) if isinstance(values, bytes) and index is not None else np.asarray(values)
        )


def _check_item_size(shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    if dtype.kind in "SUV":
        check_array_size((*shape, dtype.itemsize))
    else:
        check_array_size(shape, dtype.itemsize)


def _read_npz_array(path: Path, member: str, index: int | None) -> np.ndarray:
    archive = open_archive(path)
    with archive.open(member) as stream:
        shape, is_fortran_order, dtype = read_npy_header(stream)
        item_shape = shape[index is not None :]
        _check_item_size(item_shape, dtype)
        byte_count = math.prod(item_shape) * dtype.itemsize
        if index is None or (archive.getinfo(member).compress_type == zipfile.ZIP_STORED and not is_fortran_order):
            stream.seek(stream.tell() + (index or 0) * byte_count)
            values = np.frombuffer(stream.read(byte_count), dtype)
            return values.reshape(item_shape, order="F" if is_fortran_order else "C")
    with _unpack_lock:
        unpacked = _unpack_array(path, member, get_file_key(path))
    return np.array(unpacked[index], order="C")


@lru_cache(maxsize=MAX_UNPACKED_ARRAYS)
def _unpack_array(path: Path, member: str, file_key: tuple[int, ...]) -> np.ndarray:
    """Map the array from an unnamed temporary file: each seek in a deflated stream would decompress it again."""
    archive = open_archive(path)
    byte_count = archive.getinfo(member).file_size
    if byte_count > shutil.disk_usage(tempfile.gettempdir()).free:
        raise ValueError(f"{member} unpacks to {byte_count / 1e9:.1f} GB, more than is free in TMPDIR")
    with archive.open(member) as stream, tempfile.TemporaryFile() as file:
        shape, is_fortran_order, dtype = read_npy_header(stream)
        shutil.copyfileobj(stream, file)
        file.flush()
        return np.memmap(file, dtype, "r", shape=shape, order="F" if is_fortran_order else "C")
