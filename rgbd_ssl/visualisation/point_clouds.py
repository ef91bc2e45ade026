"""Labelled point clouds, and their PLY files."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rgbd_ssl.data.frame import Frame
from rgbd_ssl.files import PathLike, write_atomically
from rgbd_ssl.geometry.cameras import backproject_depth

FORMAT_VERSION = 1
NO_LABEL = -1
MAX_NAME_LENGTH = 64
"""Open3D's PLY parser limits a header line to 1,024 bytes, and JSON escapes a character as up to 12."""
PLY_TYPES = {"<f4": "float", "<i4": "int", "|u1": "uchar"}
CHANNELS = ("red", "green", "blue")


@dataclass
class PointCloud:
    """One point for each pixel with measured depth, in row-major order."""

    points: np.ndarray
    """(N, 3) float32 metres in the colour camera's frame: x right, y down, z forward."""
    pixels: np.ndarray
    """(N, 2): each point's row and column in the frame."""
    camera_colours: np.ndarray
    """(N, 3) uint8 RGB."""
    colours: np.ndarray
    """(N, 3) uint8 RGB: the class's colour, or the camera's for a point without a label."""
    labels: np.ndarray
    """(N,) int32 keys of `class_names`, or `NO_LABEL`."""
    class_names: dict[int, str]
    metadata: dict[str, str]
    """Written as header comments."""
    instances: np.ndarray | None = None
    """From a detector, (N,) int32: the index of the box that contains the point, or `NO_LABEL`."""

    def __len__(self) -> int:
        return len(self.points)

    def save_ply(self, path: PathLike) -> None:
        """Write a binary PLY file, replacing any file at `path`."""
        columns = {
            **dict(zip("xyz", self.points.astype("<f4", copy=False).T, strict=True)),
            **dict(zip(CHANNELS, self.colours.T, strict=True)),
            "label": self.labels.astype("<i4", copy=False),
            **({} if self.instances is None else {"instance": self.instances.astype("<i4", copy=False)}),
            **{f"camera_{name}": column for name, column in zip(CHANNELS, self.camera_colours.T, strict=True)},
        }
        header = [
            "ply",
            "format binary_little_endian 1.0",
            f"comment rgbd-ssl format {FORMAT_VERSION}",
            *(f"comment {key} {value}" for key, value in self.metadata.items()),
            *(f"comment class {key} {json.dumps(name[:MAX_NAME_LENGTH])}" for key, name in self.class_names.items()),
            f"element vertex {len(self)}",
            *(f"property {PLY_TYPES[column.dtype.str]} {name}" for name, column in columns.items()),
            "end_header\n",
        ]
        vertices = np.empty(len(self), [(name, column.dtype) for name, column in columns.items()])
        for name, column in columns.items():
            vertices[name] = column
        with write_atomically(Path(path)) as temporary_path, temporary_path.open("wb") as file:
            file.write("\n".join(header).encode("ascii"))
            file.write(vertices.tobytes())


def backproject_frame(frame: Frame, class_names: dict[int, str], max_point_count: int | None = None) -> PointCloud:
    """A cloud without labels. The pixel grid is strided as needed to keep within `max_point_count`."""
    height, width = frame.size
    stride = 1
    while max_point_count and math.ceil(height / stride) * math.ceil(width / stride) > max_point_count:
        stride += 1
    depth = frame.depth[:, ::stride, ::stride]
    intrinsics = frame.resolve_intrinsics().float().clone()
    intrinsics[:2] /= stride
    is_measured = depth[0].numpy() > 0
    points = _select_pixels(backproject_depth(depth[None], intrinsics[None])[0].numpy(), is_measured)
    camera_colours = _select_pixels(frame.rgb[:, ::stride, ::stride].numpy(), is_measured)
    metadata = {
        "axes": "x right, y down, z forward",
        "depth_kind": frame.depth_kind,
        "intrinsics": "assumed" if frame.intrinsics is None else "stated",
    }
    pixels = stride * np.argwhere(is_measured)
    labels = np.full(len(points), NO_LABEL, np.int32)
    return PointCloud(points, pixels, camera_colours, camera_colours.copy(), labels, class_names, metadata)


def _select_pixels(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """(N, C) from (C, H, W). Masking each channel is several times faster than masking the image."""
    return np.stack([channel[mask] for channel in image], axis=1)
