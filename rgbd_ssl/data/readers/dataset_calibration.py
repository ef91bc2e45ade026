"""Applying calibration files and the `intrinsics` option to an opened dataset of any format."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
import torch

from rgbd_ssl.console import logger
from rgbd_ssl.data.decoders.calibration_fields import split_key
from rgbd_ssl.data.decoders.depth import STATED_MEDIAN_RANGE_M
from rgbd_ssl.data.decoders.stated_units import read_stated_unit
from rgbd_ssl.data.decoders.units import DepthUnit, convert_to_metres
from rgbd_ssl.data.frame import DatasetInfo, Frame, FrameDataset, Subset
from rgbd_ssl.data.identity import mark_as_modifying
from rgbd_ssl.data.readers.calibration_index import CalibrationFiles, Candidates
from rgbd_ssl.data.readers.camera_index import CameraIndex
from rgbd_ssl.data.readers.file_dataset import CALIBRATED_LAYOUTS, FileDataset
from rgbd_ssl.data.readers.frame_calibration import (
    FrameCalibration,
    RawFrame,
    Reading,
    get_size,
    read_intrinsics_option,
)
from rgbd_ssl.data.readers.names import ALIGNED_WORDS
from rgbd_ssl.data.readers.recording import Recording, RecordingDataset
from rgbd_ssl.data.readers.unused_files import subtract_used_files
from rgbd_ssl.data.registration_check import group_indices, select_evenly
from rgbd_ssl.errors import InputError, UnreadableFileError
from rgbd_ssl.files import PathLike
from rgbd_ssl.geometry.calibration import Calibration
from rgbd_ssl.geometry.edge_agreement import extract_edges, score_unmoved
from rgbd_ssl.geometry.registration import Registration

MAX_COMPARED_DIRECTORIES = 8
COMPARED_FRAMES = 3
MIN_ALTERNATIVE_SCORE = 5.0
MIN_ALTERNATIVE_RATIO = 1.5
"""Another reading than the expected one applies only if its edges agree this much better."""


@runtime_checkable
class RawFrameSource(Protocol):
    """A dataset of image files, which registers its frames with `frame_calibration`."""

    frame_calibration: FrameCalibration
    info: DatasetInfo

    def __len__(self) -> int: ...

    def get_paths(self, index: int) -> tuple[str, str]: ...

    def read_raw_frame(self, index: int) -> RawFrame: ...


@mark_as_modifying
class CalibratedDataset(Subset):
    """`frames` with the cameras of the `intrinsics` option, for formats that state their own."""

    def __init__(self, frames: FrameDataset, calibration: FrameCalibration) -> None:
        super().__init__(frames, range(len(frames)))
        self.calibration = calibration

    def read_frame(self, index: int) -> Frame:
        frame = super().read_frame(index)
        depth, intrinsics = self.calibration.register_depth(RawFrame((frame.id, frame.id), frame.rgb, frame.depth))
        return replace(frame, depth=depth, intrinsics=intrinsics)

    def get_fingerprint(self, index: int) -> str:
        frame_id = self.get_frame_id(index)
        return super().get_fingerprint(index) + self.calibration.get_fingerprint(frame_id, frame_id)


def open_calibrated(
    open_frames: Callable[[DepthUnit | None], FrameDataset],
    unit: DepthUnit | None,
    intrinsics: PathLike | None,
    assume_registered: bool,
) -> FrameDataset:
    """Call `open_frames` with a depth unit, and register its depth where both cameras are calibrated."""
    override = None if intrinsics is None else read_intrinsics_option(intrinsics)
    stated_unit = read_stated_unit(sorted(override.paths)) if override and not unit else None
    frames = open_frames(unit or stated_unit)
    if stated_unit and _is_converted_already(frames):
        frames = open_frames(None)
    if isinstance(frames, FileDataset):
        if override and frames.layout in CALIBRATED_LAYOUTS:
            frames.cameras = CameraIndex()
        frames.check_first_camera()
    is_public_layout = isinstance(frames, FileDataset) and frames.layout not in CALIBRATED_LAYOUTS
    if isinstance(frames, RecordingDataset):
        calibration = FrameCalibration(frames.root if frames.root.is_dir() else frames.root.parent)
        calibration.override = override
        calibrate = partial(_calibrate_recordings, frames, calibration, assume_registered)
        _retry_without_parents(calibrate, calibration, frames.info, frames.root)
    elif isinstance(frames, RawFrameSource) and not (override and is_public_layout):
        frames.frame_calibration.override = override
        calibrate = partial(_calibrate_files, frames, assume_registered)
        _retry_without_parents(calibrate, frames.frame_calibration, frames.info)
    elif override:
        frames = _override_cameras(frames, override, assume_registered)
    return frames


def _retry_without_parents(
    calibrate: Callable[[], None], calibration: FrameCalibration, info: DatasetInfo, path: Path | None = None
) -> None:
    """An unusable file above `path`, by default the root, may be another dataset's, so it is only a warning."""
    try:
        calibrate()
    except InputError as error:
        if calibration.index is None:
            raise
        calibration.index.exclude_parents(path or calibration.index.root)
        calibrate()
        info.notes.append(f"The calibration files outside the dataset are not used. {error}")
        logger.warning(info.notes[-1])


def _is_converted_already(frames: FrameDataset) -> bool:
    """Whether a calibration file's depth scale gives impossible distances, since the depth is stored in metres."""
    with suppress(UnreadableFileError):
        depth_m = (frames.read_raw_frame(0).depth_m if isinstance(frames, RawFrameSource) else frames[0].depth).numpy()
        return bool(depth_m.any() and np.median(depth_m[depth_m > 0]) < STATED_MEDIAN_RANGE_M[0])
    return False


def _read_samples(read_raw: Callable[[int], RawFrame], indices: Sequence[int]) -> list[RawFrame]:
    samples = []
    for index in select_evenly(indices, COMPARED_FRAMES):
        with suppress(UnreadableFileError):
            samples.append(read_raw(index))
    return samples


def _score_reading(calibration: FrameCalibration, samples: list[RawFrame], reading: Reading) -> float:
    scores = []
    for sample in samples:
        depth_m = Registration(calibration.resolve_calibration(sample, reading)).register_frame(
            sample.rgb, sample.depth_m
        )[1]
        edges = extract_edges(sample.rgb, depth_m) if get_size(depth_m) == get_size(sample.rgb) else None
        scores.append(score_unmoved(edges) if edges else 0.0)
    return float(np.mean(scores))


def select_reading(calibration: FrameCalibration, samples: list[RawFrame], info: DatasetInfo) -> Reading:
    """Recorders often save aligned depth beside the raw stream's calibration, so the images decide. Adds a note."""
    if not samples:
        return "stated"
    sample = samples[0]
    stated = calibration.resolve_calibration(sample, "stated")
    candidates = calibration.find_candidates(*sample.paths)
    if candidates.depth and stated.colour is None:
        _add_note(info, f"{candidates.depth[0].path} holds the depth camera alone; the colour camera's is assumed.")
    if not Registration(stated).is_warp_required(get_size(sample.rgb), get_size(sample.depth_m)):
        return "stated"
    readings: list[Reading] = ["stated", "registered"]
    if not ALIGNED_WORDS.isdisjoint(split_key(sample.paths[1])):
        readings.reverse()
    is_direction_assumed = any(not entry.is_direction_stated for entry in candidates.extrinsics)
    if is_direction_assumed:
        readings.append("inverse")
    scores = {reading: _score_reading(calibration, samples, reading) for reading in readings}
    reading = max(scores, key=scores.__getitem__)
    if scores[reading] < max(MIN_ALTERNATIVE_SCORE, MIN_ALTERNATIVE_RATIO * scores[readings[0]]):
        reading = readings[0]

    path = candidates.depth[0].path
    if reading == "registered":
        note = f"Depth is registered to colour already, so the depth camera in {path} is not applied."
    elif stated.depth_to_colour is None:
        note = f"Depth is registered to colour with {path}. No extrinsics are stated: one viewpoint is assumed."
    elif is_direction_assumed:
        direction = "depth to colour" if reading == "stated" else "colour to depth"
        note = f"Depth is registered to colour with {path}. Its extrinsics are assumed to map {direction}."
    else:
        note = f"Depth is registered to colour with {path}."
    _add_note(info, note)
    return reading


def _add_note(info: DatasetInfo, note: str) -> None:
    if note not in info.notes:
        info.notes.append(note)
        logger.info(note)


def _report_outside_source(candidates: Candidates, root: Path, info: DatasetInfo) -> None:
    """A file beside or above the dataset may belong to another one."""
    if candidates.colour and not candidates.colour[0].path.is_relative_to(os.path.abspath(root)):
        _add_note(info, f"The intrinsics are those of {candidates.colour[0].path}.")


def _calibrate_files(frames: RawFrameSource, assume_registered: bool) -> None:
    calibration = frames.frame_calibration
    if assume_registered:
        calibration.default_reading = "registered"
    groups = group_indices(len(frames), lambda index: os.path.dirname(frames.get_paths(index)[1]))
    for directory, indices in select_evenly(list(groups.items()), MAX_COMPARED_DIRECTORIES):
        candidates = calibration.find_candidates(*frames.get_paths(indices[0]))
        if candidates.depth and calibration.default_reading != "registered":
            samples = _read_samples(frames.read_raw_frame, indices)
            calibration.readings[directory] = select_reading(calibration, samples, frames.info)
        elif candidates.colour:
            for sample in _read_samples(frames.read_raw_frame, indices[:1]):
                calibration.resolve_calibration(sample, "registered")  # Raises for an ambiguous camera or a wrong size.
        if calibration.index and not calibration.override:
            _report_outside_source(candidates, calibration.index.root, frames.info)
    if calibration.readings:
        calibration.default_reading = Counter(calibration.readings.values()).most_common(1)[0][0]


def _override_cameras(frames: FrameDataset, override: CalibrationFiles, assume_registered: bool) -> FrameDataset:
    def read_raw(index: int) -> RawFrame:
        frame = frames.read_frame(index)
        return RawFrame((frame.id, frame.id), frame.rgb, frame.depth)

    calibration = FrameCalibration(None)
    calibration.override = override
    calibration.default_reading = "registered"
    if not assume_registered:
        calibration.default_reading = select_reading(
            calibration, _read_samples(read_raw, range(len(frames))), frames.info
        )
    return CalibratedDataset(frames, calibration)


def _calibrate_recordings(frames: RecordingDataset, calibration: FrameCalibration, assume_registered: bool) -> None:
    """A recording's own calibration takes precedence over files beside it, and the option over both."""
    assert calibration.index
    override = calibration.override
    for recording, unit in zip(frames.recordings, frames.units, strict=True):
        paths = _get_image_paths(recording, calibration.index.root)
        stated = recording.get_calibration(0)
        recording.calibration_override = None
        if assume_registered and stated.depth:
            stated = Calibration(stated.colour)
            recording.calibration_override = stated
        candidates = calibration.find_candidates(*paths) if override or stated.colour is None else Candidates()
        read_raw = partial(_read_recorded_frame, recording, unit, paths)
        if candidates.colour and (samples := _read_samples(read_raw, range(len(recording)))):
            reading = "registered" if assume_registered else select_reading(calibration, samples, frames.info)
            resolved = calibration.resolve_calibration(samples[0], reading)
            recording.calibration_override = resolved if candidates.depth else replace(stated, colour=resolved.colour)
        if not override:
            _report_outside_source(candidates, frames.root, frames.info)
    if frames.root.is_dir():
        calibration_paths = calibration.index.get_relative_paths() - frames.used_text_paths
        frames.info.unused_files = subtract_used_files(frames.info.unused_files, calibration_paths)


def _get_image_paths(recording: Recording, root: Path) -> tuple[str, str]:
    if recording.image_paths:
        return os.path.relpath(recording.image_paths[0], root), os.path.relpath(recording.image_paths[1], root)
    directory = os.path.relpath(os.path.commonpath([path.parent for path in recording.paths] or [root]), root)
    path = f"{directory}/{recording.name.replace('/', ' ')}"  # The name selects among a file's cameras.
    return path, path


def _read_recorded_frame(recording: Recording, unit: DepthUnit, paths: tuple[str, str], index: int) -> RawFrame:
    rgb, stored = recording.read_images(index)
    return RawFrame(paths, rgb, torch.from_numpy(convert_to_metres(stored, unit, recording.name))[None])
