""".npz and HDF5 files that hold both colour and depth, as a sequence or as one frame."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.decoders.archives import get_file_key
from rgbd_ssl.data.decoders.arrays import InMemoryFile, normalise_image_axes
from rgbd_ssl.data.decoders.bit_depth import check_white_level, infer_white_level
from rgbd_ssl.data.decoders.calibration import check_intrinsics
from rgbd_ssl.data.decoders.colour import convert_colour_array, decode_colour
from rgbd_ssl.data.decoders.containers import CONTAINER_SUFFIXES, read_container_array
from rgbd_ssl.data.decoders.depth import extract_single_channel, read_samples
from rgbd_ssl.data.decoders.labels import convert_label_array
from rgbd_ssl.data.decoders.sidecars import find_white_level
from rgbd_ssl.data.decoders.stated_units import StatedUnit
from rgbd_ssl.data.decoders.units import describe_unit
from rgbd_ssl.data.readers.captures.container_layout import CameraArrays, ContainerLayout
from rgbd_ssl.data.readers.captures.scan import CaptureScan
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, get_stem, join_path
from rgbd_ssl.data.readers.names import split_words
from rgbd_ssl.data.readers.recording import Recording
from rgbd_ssl.errors import InputError, UnreadableFileError
from rgbd_ssl.geometry.calibration import Calibration, Camera

LAYOUT = "arrays"
MAX_PROBED_FILES = 3
_DIGITS = re.compile(r"[0-9]+")


class ContainerRecording(Recording):
    """One sequence file, or a series of single-frame files with the arrays of the first, which `layout` describes."""

    def __init__(self, name: str, paths: list[Path], layout: ContainerLayout, arrays: CameraArrays) -> None:
        super().__init__(name, paths)
        self.arrays = arrays
        self.is_sequence = arrays.frame_count is not None
        self.stated_unit = layout.read_unit(arrays)
        self.intrinsics = layout.read_intrinsics(arrays)
        self.times_s = layout.read_times_s(arrays)
        self.white_level: float | None = None
        if len(self) and not arrays.is_encoded and layout.headers[arrays.names["colour"]].dtype != np.uint8:
            samples = read_samples(lambda index: self._read_image("colour", index), range(len(self))).values()
            self.white_level = find_white_level(paths[0].parent) or infer_white_level(list(samples), paths[0])

    def __len__(self) -> int:
        return len(self.paths) if self.arrays.frame_count is None else self.arrays.frame_count

    def _get_path(self, index: int) -> Path:
        return self.paths[0 if self.is_sequence else index]

    def get_frame_name(self, index: int) -> str:
        return super().get_frame_name(index) if self.is_sequence else self.paths[index].stem

    def get_frame_paths(self, index: int) -> Sequence[Path]:
        return [self._get_path(index)]

    def get_frame_key(self, index: int) -> object:
        return self.arrays.names, self.white_level, index if self.is_sequence else None

    def _read_array(self, role: str, index: int) -> np.ndarray:
        return read_container_array(self._get_path(index), self.arrays.names[role], index if self.is_sequence else None)

    def _read_image(self, role: str, index: int) -> np.ndarray:
        values = self._read_array(role, index)
        try:
            return normalise_image_axes(values)
        except ValueError as error:
            raise UnreadableFileError(
                f"Cannot read {self.arrays.names[role]} in {self._get_path(index)}: {error}. Replace the file."
            ) from error

    def read_colour(self, index: int) -> Tensor:
        name = f"{self._get_path(index)} ({self.arrays.names['colour']}, frame {index})"
        if self.arrays.is_encoded:
            return decode_colour(InMemoryFile(name, self._read_array("colour", index).tobytes()))
        values = self._read_image("colour", index)
        if self.white_level and values.dtype != np.uint8:
            check_white_level(values, self.white_level, name)
        rgb = convert_colour_array(values, self.white_level, name)
        return rgb.flip(0) if "bgr" in split_words(self.arrays.names["colour"]) else rgb

    def read_stored_depth(self, index: int) -> np.ndarray:
        return extract_single_channel(self._read_image("depth", index), self._get_path(index))

    def read_images(self, index: int) -> tuple[Tensor, np.ndarray]:
        rgb, stored = super().read_images(index)
        path = self._get_path(index)
        if (intrinsics := self._read_intrinsics(index)) is not None:
            check_intrinsics(torch.from_numpy(intrinsics), (rgb.shape[1], rgb.shape[2]), path)
        if (
            self.unit
            and not self.is_sequence
            and (unit := _open_layout(path).read_unit(self.arrays)) != self.stated_unit
        ):
            raise InputError(
                f"{path} states the depth unit {describe_unit(unit or 'none')}, unlike {self.paths[0].name}. "
                "Put the files of each unit in their own directory."
            )
        return rgb, stored

    def has_labels(self) -> bool:
        return "labels" in self.arrays.names

    def read_labels(self, index: int) -> Tensor | None:
        if not self.is_sequence and self.arrays.names["labels"] not in _open_layout(self.paths[index]).headers:
            return None
        return convert_label_array(self._read_image("labels", index))

    def _read_intrinsics(self, index: int) -> np.ndarray | None:
        if self.intrinsics is None or self.is_sequence:
            return None if self.intrinsics is None else self.intrinsics[index % len(self.intrinsics)]
        with suppress(UnreadableFileError):  # Reading the images reports it.
            if (intrinsics := _open_layout(self.paths[index]).read_intrinsics(self.arrays)) is not None:
                return intrinsics[0]
        return None

    def get_calibration(self, index: int) -> Calibration:
        intrinsics = self._read_intrinsics(index)
        if intrinsics is None:
            return super().get_calibration(index)
        try:
            return Calibration(Camera(intrinsics))
        except InputError as error:
            raise InputError(f"{self._get_path(index)}: {error}") from error


def _open_layout(path: Path) -> ContainerLayout:
    try:
        return _open_cached_layout(path, get_file_key(path))
    except OSError as error:
        raise UnreadableFileError(f"Cannot read {path}: {error.strerror}.") from error


@lru_cache(maxsize=32)
def _open_cached_layout(path: Path, file_key: tuple[int, ...]) -> ContainerLayout:
    return ContainerLayout(path)


def has_frames(path: Path) -> bool:
    """Whether `path` is a container with both colour and depth arrays."""
    with suppress(UnreadableFileError):
        return path.suffix.lower() in CONTAINER_SUFFIXES and _open_layout(path).has_colour_and_depth()
    return False


def find_captures(tree: DirectoryIndex) -> list[list[str]]:
    """Each directory's containers, in natural order. Of a numbered series, only the first few files are opened."""
    captures = []
    for directory, names in tree.media.items():
        series = defaultdict(list)
        for name in names:
            if name.lower().endswith(CONTAINER_SUFFIXES):
                series[_DIGITS.sub("", name)].append(join_path(directory, name))
        for paths in series.values():
            paths.sort(key=lambda path: _DIGITS.sub(lambda match: match[0].zfill(20), path))
        paths = [
            path
            for _, paths in sorted(series.items())
            if any(has_frames(tree.root / path) for path in paths[:MAX_PROBED_FILES])
            for path in paths
        ]
        captures += [paths] if paths else []
    return captures


def add_recordings(scan: CaptureScan, paths: list[str]) -> None:
    """A sequence file is a recording. The other files of the directory are the frames of one recording."""
    directory = posixpath.dirname(paths[0])
    frame_layout = None
    frame_series = set()
    frame_paths = []
    for path in paths:
        if _DIGITS.sub("", path) in frame_series:
            frame_paths.append(path)
            continue
        try:
            layout = ContainerLayout(scan.root / path)
        except UnreadableFileError as error:
            scan.notes.append(str(error))
            continue
        cameras = layout.select_cameras(scan.cameras)
        if any(arrays.frame_count is not None for arrays in cameras.values()):
            _add_cameras(scan, get_stem(path), [path], layout)
        elif cameras:
            frame_layout = frame_layout or layout
            frame_series.add(_DIGITS.sub("", path))
            frame_paths.append(path)
    if frame_layout:
        _add_cameras(scan, directory, frame_paths, frame_layout)


def _add_cameras(scan: CaptureScan, prefix: str, paths: list[str], layout: ContainerLayout) -> None:
    cameras = layout.select_cameras(scan.cameras)
    for camera, arrays in cameras.items():
        name = "/".join(filter(None, (prefix, camera)))
        recording = ContainerRecording(name, [scan.root / path for path in paths], layout, arrays)
        statement = StatedUnit(recording.stated_unit, layout.path) if recording.stated_unit else None
        directory = posixpath.dirname(paths[0])
        recording.unit_group = (directory, layout.headers[arrays.names["depth"]].dtype.kind)
        scan.apply_stated_unit(recording, directory, statement)
        if recording.intrinsics is None and not camera:
            scan.apply_calibration_files(recording, paths[0], paths[0])
        scan.recordings.append(recording)
    used_names = {name for arrays in cameras.values() for name in arrays.names.values()}
    scan.unpaired += [f"array {name} of {paths[0]}" for name in layout.roles if name not in used_names]
