"""From the calibration files of a dataset, or the `intrinsics` option, to each frame's `Calibration`."""

import os
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.decoders.calibration import check_intrinsics, parse_intrinsics
from rgbd_ssl.data.decoders.calibration_fields import split_key
from rgbd_ssl.data.decoders.calibration_files import CalibrationEntry, read_calibration_file
from rgbd_ssl.data.readers.calibration_index import (
    CalibrationFiles,
    CalibrationIndex,
    Candidates,
    list_matches,
    select_candidates,
)
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import PathLike
from rgbd_ssl.geometry.calibration import Calibration, Camera, Size, has_same_aspect
from rgbd_ssl.geometry.registration import Registration

INTRINSICS_OPTION = "--intrinsics (--data.intrinsics in training; intrinsics= in Python)"
RECTIFIED_WORDS = frozenset({"rect", "rectified", "undistorted"})

type Reading = Literal["stated", "inverse", "registered"]
"""The extrinsics apply as stated or in the other direction, or the stored depth is registered already."""


class RawFrame(NamedTuple):
    paths: tuple[str, str]
    """Of colour and depth, relative to the dataset's root."""
    rgb: Tensor
    depth_m: Tensor
    """(1, h, w), before registration."""
    intrinsics: Tensor | None = None
    """From a layout, a manifest or a matrix file. They take precedence over other calibration files."""


def read_intrinsics_option(option: PathLike) -> CalibrationFiles:
    """`option` is a calibration file, a directory of them, or fx,fy,cx,cy."""
    files = CalibrationFiles()
    path = Path(option).expanduser()
    if os.path.isdir(path):
        files.add_directory(path, nesting=1)
        require(not files.error, files.error)
    elif os.path.isfile(path):
        files.add_entries(read_calibration_file(path, is_intrinsics=True))
    else:
        require(not path.suffix[1:].isalpha(), f"--intrinsics {option} does not exist. Check the path.")
        camera = Camera(parse_intrinsics(str(option), "--intrinsics").numpy())
        files.add_entries([CalibrationEntry("colour", (), Path("--intrinsics"), camera)])
    roles = {entry.role for entries in files.entries.values() for entry in entries}
    require(
        files.series or roles & {"colour", "unknown"},
        f"--intrinsics {option} holds no colour camera. Pass a file with its fx, fy, cx and cy, or its matrix K.",
    )
    return files


def _is_same_camera(camera: Camera, other: Camera) -> bool:
    return np.allclose(camera.intrinsics, other.intrinsics, rtol=1e-3)


def _select_camera(entries: Sequence[CalibrationEntry], size: Size) -> CalibrationEntry | None:
    """The entry for images of `size`. Raises if several remain and differ."""
    cameras = [(entry, entry.camera) for entry in entries if entry.camera]
    cameras = [(entry, camera) for entry, camera in cameras if camera.size in (size, None)] or cameras
    if not cameras:
        return None
    first, first_camera = max(cameras, key=lambda item: (item[0].transform is not None, len(item[1].distortion)))
    for entry, camera in cameras:
        if not _is_same_camera(camera, first_camera):
            names = [f"{item.path} ({' '.join(item.name)})" if item.name else str(item.path) for item in (first, entry)]
            raise InputError(
                f"Both {names[0]} and {names[1]} could be the camera of images of {size[1]}×{size[0]}, with fx "
                f"{first_camera.intrinsics[0, 0]:g} and {camera.intrinsics[0, 0]:g}. Name the cameras color and depth, "
                f"or pass the right one with {INTRINSICS_OPTION}."
            )
    return first


def _get_camera(entry: CalibrationEntry, image_path: str) -> Camera:
    assert entry.camera
    if RECTIFIED_WORDS.isdisjoint(split_key(image_path)):
        return entry.camera
    return entry.rectified_camera or Camera(entry.camera.intrinsics, entry.camera.size)


def _check_size(camera: Camera, size: Size, path: Path) -> None:
    if camera.size is None:
        check_intrinsics(torch.from_numpy(camera.intrinsics), size, path)
    elif not has_same_aspect(camera.size, size):
        raise InputError(
            f"{path} is for images of {camera.size[1]}×{camera.size[0]}, but they are {size[1]}×{size[0]}. "
            f"Correct it, or pass the calibration at this resolution with {INTRINSICS_OPTION}."
        )


def _select_transform(
    entries: Sequence[CalibrationEntry], colour: CalibrationEntry | None, depth: CalibrationEntry
) -> np.ndarray | None:
    if colour and colour.transform is not None and depth.transform is not None:
        return colour.transform @ np.linalg.inv(depth.transform)
    stated = [(entry.path, entry.transform) for entry in entries if entry.transform is not None]
    for path, transform in stated[1:]:
        require(
            np.allclose(transform, stated[0][1], atol=2e-3),
            f"{stated[0][0]} and {path} hold different extrinsics between depth and colour. Keep one.",
        )
    return stated[0][1] if stated else None


@lru_cache(maxsize=16)
def _describe_candidates(candidates: Candidates) -> str:
    return repr([
        (entry.camera, entry.rectified_camera, None if entry.transform is None else entry.transform.tolist())
        for entries in candidates
        for entry in entries
    ])  # fmt: skip


class FrameCalibration:
    """Paths are those of a frame's colour and depth, relative to `root`. With no `root`, no files are searched."""

    def __init__(self, root: Path | None) -> None:
        self.index = CalibrationIndex(root) if root else None
        self.override: CalibrationFiles | None = None
        self.readings: dict[str, Reading] = {}
        """By the directory of the depth files."""
        self.default_reading: Reading = "stated"

    def find_candidates(self, colour_path: str, depth_path: str) -> Candidates:
        try:
            candidates = self.index.find_candidates(colour_path, depth_path) if self.index else Candidates()
        except InputError:
            if not self.override:
                raise
            candidates = Candidates()
        if not self.override:
            return candidates
        specified = select_candidates(*(list_matches(path, [self.override]) for path in (colour_path, depth_path)))
        require(specified.colour, f"--intrinsics holds no colour camera for {colour_path}. Add one.")
        return Candidates(*(entries or fallback for entries, fallback in zip(specified, candidates, strict=True)))

    def get_reading(self, depth_path: str) -> Reading:
        return self.readings.get(os.path.dirname(depth_path), self.default_reading)

    def get_fingerprint(self, colour_path: str, depth_path: str) -> str:
        candidates = self.find_candidates(colour_path, depth_path)
        return f"{_describe_candidates(candidates)} {self.get_reading(depth_path)}" if any(candidates) else ""

    def resolve_calibration(self, frame: RawFrame, reading: Reading | None = None) -> Calibration:
        """It has no colour camera if `frame.intrinsics` apply and depth needs no registration."""
        paths = frame.paths
        sizes = get_size(frame.rgb), get_size(frame.depth_m)
        intrinsics = frame.intrinsics
        candidates = self.find_candidates(*paths)
        colour_entries = candidates.colour
        colour = None
        if intrinsics is not None and not self.override:
            if not candidates.depth:
                return Calibration(None)
            colour = Camera(intrinsics.numpy())
            colour_entries = tuple(
                entry for entry in colour_entries if entry.camera and _is_same_camera(entry.camera, colour)
            )
        if colour_entry := _select_camera(colour_entries, sizes[0]):
            colour = _get_camera(colour_entry, paths[0])
            _check_size(colour, sizes[0], colour_entry.path)
        reading = reading or self.get_reading(paths[1])
        if colour is None or reading == "registered":
            return Calibration(colour)
        depth_entry = _select_camera(candidates.depth, sizes[1])
        if depth_entry is None:
            return Calibration(colour)
        depth = _get_camera(depth_entry, paths[1])
        try:
            _check_size(depth, sizes[1], depth_entry.path)
        except InputError:
            if sizes[0] != sizes[1]:
                raise
            return Calibration(colour)  # A driver registered the depth, and the file describes the raw stream.
        calibration = Calibration(colour, depth, _select_transform(candidates.extrinsics, colour_entry, depth_entry))
        if reading == "inverse" and calibration.depth_to_colour is not None:
            return replace(calibration, depth_to_colour=np.linalg.inv(calibration.depth_to_colour))
        return calibration

    def register_depth(self, frame: RawFrame) -> tuple[Tensor, Tensor | None]:
        """The frame's depth in the colour camera, if the calibration allows, and that camera's intrinsics."""
        calibration = self.resolve_calibration(frame)
        if calibration.colour is None:
            return frame.depth_m, frame.intrinsics
        _, depth_m, _, intrinsics = Registration(calibration).register_frame(frame.rgb, frame.depth_m)
        return depth_m, intrinsics if frame.intrinsics is None or self.override else frame.intrinsics


def get_size(image: Tensor) -> Size:
    return image.shape[-2], image.shape[-1]
