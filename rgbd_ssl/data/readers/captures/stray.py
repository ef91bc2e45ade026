"""Stray Scanner captures: `rgb.mp4`, depth files in millimetres, and intrinsics in CSV files."""

import csv
from pathlib import Path

import numpy as np

from rgbd_ssl.data.decoders.calibration import check_intrinsics, parse_intrinsics
from rgbd_ssl.data.decoders.video import VideoStream
from rgbd_ssl.data.readers.captures.scan import CaptureScan
from rgbd_ssl.data.readers.captures.video import VideoCapture, VideoRecording, list_depth_files
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, join_path
from rgbd_ssl.errors import InputError
from rgbd_ssl.files import read_text
from rgbd_ssl.geometry.calibration import Calibration, Camera

LAYOUT = "Stray Scanner"
VIDEO_FILE = "rgb.mp4"
CAMERA_FILE = "camera_matrix.csv"
ODOMETRY_FILE = "odometry.csv"
ODOMETRY_COLUMNS = ("timestamp", "fx", "fy", "cx", "cy")


class StrayRecording(VideoRecording):
    odometry: np.ndarray
    """(N, 5) values of `ODOMETRY_COLUMNS` for each frame, NaN where the app's version does not write them."""

    def get_calibration(self, index: int) -> Calibration:
        """Autofocus changes the intrinsics, and `CAMERA_FILE` has only those of the last frame."""
        _, fx, fy, cx, cy = self.odometry[index]
        if not np.isfinite([fx, fy, cx, cy]).all() or min(fx, fy) <= 0:
            return self.calibration
        return Calibration(Camera(np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])))


def find_captures(tree: DirectoryIndex) -> list[VideoCapture]:
    return [
        VideoCapture(join_path(directory, VIDEO_FILE), depth_directory, tree.media[depth_directory])
        for directory in tree.find_directories_with(VIDEO_FILE, CAMERA_FILE)
        if (depth_directory := join_path(directory, "depth")) in tree.media
    ]


def _read_odometry(path: Path, frame_indices: np.ndarray) -> np.ndarray:
    rows = csv.DictReader(read_text(path).splitlines() if path.is_file() else [], skipinitialspace=True)
    try:
        rows_by_frame = {_parse_float(row.get("frame")): row for row in rows}
    except csv.Error as error:
        raise InputError(f"{path} is not valid CSV: {error}. Restore or remove it.") from error
    frame_rows = (rows_by_frame.get(frame_index, {}) for frame_index in frame_indices.tolist())
    values = [_parse_float(row.get(column)) for row in frame_rows for column in ODOMETRY_COLUMNS]
    return np.reshape(values, (-1, len(ODOMETRY_COLUMNS)))


def _parse_float(text: str | None) -> float:
    try:
        return float(text or "")
    except ValueError:
        return np.nan


def add_recordings(scan: CaptureScan, capture: VideoCapture) -> None:
    name = capture.video.rpartition("/")[0]
    if not scan.is_selected(name):
        return
    directory = scan.root / name
    video = VideoStream(directory / VIDEO_FILE)
    depth_paths = list_depth_files(directory / "depth", capture.depth_names)
    # The app stamps frame 0 before the start of the video, whose edit list then hides it.
    is_first_hidden = bool(len(video)) and (video.keyframe_timestamps < video.timestamps[0]).any()
    paths_by_index = {int(sort_key[-1]): path for sort_key, path in depth_paths.items()}
    recording = StrayRecording(name, video, paths_by_index, int(is_first_hidden))
    recording.unit = "mm"
    intrinsics = parse_intrinsics(read_text(directory / CAMERA_FILE), directory / CAMERA_FILE)
    check_intrinsics(intrinsics, video.size, directory / CAMERA_FILE)
    recording.calibration = Calibration(Camera(intrinsics.numpy()))
    recording.odometry = _read_odometry(directory / ODOMETRY_FILE, recording.frame_indices)
    if np.isfinite(recording.odometry[:, 0]).all():
        recording.times_s = recording.odometry[:, 0]
    scan.used_paths += [directory / CAMERA_FILE, directory / ODOMETRY_FILE]
    scan.notes += video.describe_truncation()
    scan.report_dropped(video.path, *recording.dropped_counts)
    scan.recordings.append(recording)
