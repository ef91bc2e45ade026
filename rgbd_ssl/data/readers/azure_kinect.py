"""Azure Kinect recordings: Matroska files with COLOR and DEPTH tracks and a calibration attachment."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rgbd_ssl.data.decoders.video import VideoStream, open_container
from rgbd_ssl.data.readers.recording import Capture, MissingStreamError, Recording, select_cameras
from rgbd_ssl.data.readers.timestamps import match_streams
from rgbd_ssl.errors import InputError, get_first_line
from rgbd_ssl.geometry.registration import Calibration, Camera

DEPTH_MODES = {
    (288, 320): (512, 96, 90),
    (576, 640): (1024, 192, 180),
    (512, 512): (512, 0, 0),
    (1024, 1024): (1024, 0, 0),
}
"""By image size: the side of the binned sensor, and the left and top of the crop, as the SDK defines them."""


class KinectRecording(Recording):
    """A frame is named by its index in the colour track."""

    def __init__(self, name: str, colour: VideoStream, depth: VideoStream, calibration: Calibration | None) -> None:
        self.colour = colour
        self.depth = depth
        self.matches = match_streams(colour.times_s, depth.times_s)
        super().__init__(name, [colour.path], "mm", calibration, colour.times_s[self.matches.colour])

    def __len__(self) -> int:
        return len(self.matches.colour)

    def get_frame_name(self, index: int) -> str:
        return f"{self.matches.colour[index]:06d}"

    def read_colour(self, index: int) -> Tensor:
        return self.colour.read_rgb(int(self.matches.colour[index]))

    def read_stored_depth(self, index: int) -> np.ndarray:
        return self.depth.read_plane(int(self.matches.depth[index]))


def open_kinect_recording(paths: Sequence[Path], name: str, cameras: Sequence[str]) -> Capture:
    (path,) = paths
    select_cameras([name], cameras, path)
    with open_container(path) as container:
        tracks = {stream.metadata.get("title", "").upper(): stream.index for stream in container.streams.video}
        attachments = {stream.name: stream.data for stream in container.streams.attachments}
    if missing_tracks := [track for track in ("COLOR", "DEPTH") if track not in tracks]:
        raise MissingStreamError(
            f"{path} has no {' or '.join(missing_tracks)} track, which an Azure Kinect recording needs. "
            "For a colour video beside a depth directory, pass the directory that holds both."
        )
    colour = VideoStream(path, tracks["COLOR"])
    depth = VideoStream(path, tracks["DEPTH"])
    calibration = None
    notes = []
    if "calibration.json" in attachments:
        calibration = _parse_calibration(attachments["calibration.json"], colour.size, depth.size, path)
    else:
        notes.append(f"{path} has no calibration.json attachment, so its depth is assumed to be registered to colour.")
    recording = KinectRecording(name, colour, depth, calibration)
    notes += recording.matches.describe_drops(path, "COLOR", "DEPTH")
    if colour.is_truncated or depth.is_truncated:
        notes.append(f"{path} is truncated. Reading its {len(recording)} whole frames.")
    return Capture("Azure Kinect", [recording], notes)


def _parse_calibration(
    data: bytes, colour_size: tuple[int, int], depth_size: tuple[int, int], path: Path
) -> Calibration:
    try:
        entries = json.loads(data.rstrip(b"\0"))["CalibrationInformation"]["Cameras"]
        by_location = {entry["Location"].removeprefix("CALIBRATION_CameraLocation"): entry for entry in entries}
        colour = by_location["PV0"]
        depth = by_location["D0"]
        # Each colour mode is the sensor scaled to its width, and cropped or extended equally at the top and bottom.
        height, width = colour_size
        scaled_height = width * colour["SensorHeight"] / colour["SensorWidth"]
        colour_camera = _create_camera(colour, colour_size, (width, scaled_height), (0, (scaled_height - height) / 2))
        if depth_size == colour_size:  # Transformed before recording: no depth mode has a colour mode's size.
            return Calibration(colour_camera)
        if depth_size not in DEPTH_MODES:
            raise ValueError(f"no depth mode is {depth_size[1]}×{depth_size[0]}")
        side, left, top = DEPTH_MODES[depth_size]
        depth_camera = _create_camera(depth, depth_size, (side, side), (left, top))
        return Calibration(colour_camera, depth_camera, _parse_pose(colour) @ np.linalg.inv(_parse_pose(depth)))
    except (ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError, RecursionError) as error:
        raise InputError(f"The calibration.json in {path} is invalid: {get_first_line(error)}. Replace it.") from error


def _create_camera(
    entry: dict[str, Any], size: tuple[int, int], scale: tuple[float, float], crop: tuple[float, float]
) -> Camera:
    """The parameters are fractions of the sensor from its corner. `scale` and `crop` are (x, y) in pixels."""
    cx, cy, fx, fy, k1, k2, k3, k4, k5, k6, _, _, p2, p1 = entry["Intrinsics"]["ModelParameters"][:14]
    intrinsics = np.array([
        [fx * scale[0], 0, cx * scale[0] - crop[0] - 0.5],
        [0, fy * scale[1], cy * scale[1] - crop[1] - 0.5],
        [0, 0, 1],
    ])  # fmt: skip
    return Camera(intrinsics, size, (k1, k2, p1, p2, k3, k4, k5, k6), "rational_polynomial")


def _parse_pose(entry: dict[str, Any]) -> np.ndarray:
    """(4, 4), from the device's reference frame into the camera, in metres."""
    pose = np.eye(4)
    pose[:3, :3] = np.reshape(entry["Rt"]["Rotation"], (3, 3))
    pose[:3, 3] = entry["Rt"]["Translation"]
    return pose
