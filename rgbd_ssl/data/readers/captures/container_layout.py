"""Identification of the colour, depth, labels and calibration among the arrays of an .npz or HDF5 file."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rgbd_ssl.data.decoders.containers import ArrayHeader, index_container, read_container_array
from rgbd_ssl.data.decoders.stated_units import parse_stated_units
from rgbd_ssl.data.decoders.units import DepthUnit
from rgbd_ssl.data.readers.columns import get_camera_key, is_image_shape, select_columns
from rgbd_ssl.data.readers.directory_index import iter_ancestors, join_path
from rgbd_ssl.data.readers.names import Role, parse_heading, split_words
from rgbd_ssl.errors import require

INTRINSICS_WORDS = frozenset({"k", "intrinsic", "intrinsics", "matrix"})
GENERIC_WORDS = frozenset({"cam", "camera", "cv", "sensor", "data", "param", "params"})
TIME_WORDS = frozenset({"time", "times", "timestamp", "timestamps"})
INTRINSICS_SHAPES = ((3, 3), (4, 4), (9,), (4,))
UNIT_KEYS = ("depth_scale", "depth_unit", "depth_units", "depth_factor")


class CameraArrays(NamedTuple):
    names: dict[str, str]
    """The array of each role."""
    frame_count: int | None
    """None if the arrays are one frame, without a frame axis."""
    is_encoded: bool
    """Whether the colour is JPEG or PNG bytes."""


def _is_encoded(header: ArrayHeader) -> bool:
    """Whether each row holds an image file, as a variable-length value or padded to one length."""
    return len(header.shape) == 1 and header.dtype.kind in "OSV"


def _count_frames(header: ArrayHeader, role: str) -> int | None:
    shape = header.shape
    if len(shape) == 3:
        channel_counts = (1, 3, 4) if role == "colour" else (1,)
        return None if shape[2] in channel_counts or (role == "colour" and shape[0] in (3, 4)) else shape[0]
    return None if len(shape) == 2 else shape[0]


class ContainerLayout:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.headers, self.attributes = index_container(path)
        self.roles = {name: role for name in self.headers if (role := self._get_role(name))}
        """The arrays that are images."""

    def has_colour_and_depth(self) -> bool:
        return {"colour", "depth"} <= set(self.roles.values())

    def select_cameras(self, cameras: Sequence[str]) -> dict[str, CameraArrays]:
        by_camera = select_columns(self.roles, self.path, cameras, self.roles).by_camera
        return {camera: self._describe_camera(names) for camera, names in by_camera.items()}

    @cached_property
    def _companions(self) -> list[tuple[str, tuple[int, ...], set[str]]]:
        """The name, shape and camera words of each array and attribute that may be intrinsics or times."""
        shapes = {name: header.shape for name, header in self.headers.items()}
        shapes |= {name: np.shape(value) for name, value in self.attributes.items()}
        entries = ((name, shape, set(get_camera_key(name).split())) for name, shape in shapes.items())
        return [entry for entry in entries if entry[2] & (INTRINSICS_WORDS | TIME_WORDS)]

    def _get_role(self, name: str) -> Role | None:
        header = self.headers[name]
        role = "colour" if "bgr" in split_words(name) else parse_heading(name).role
        if role == "colour" and (_is_encoded(header) or self._has_padded_images(name)):
            return role
        if role == "labels" and header.dtype.kind not in "iu":  # A boolean mask marks valid pixels, not classes.
            return None
        return role if is_image_shape(header.shape) and len(header.shape) <= 4 else None

    def _has_padded_images(self, name: str) -> bool:
        shape, dtype = self.headers[name]
        if len(shape) != 2 or dtype != np.uint8 or not shape[0]:
            return False
        return read_container_array(self.path, name, 0).tobytes().startswith((b"\xff\xd8\xff\xe0", b"\x89PNG"))

    def _describe_camera(self, names: dict[str, str]) -> CameraArrays:
        counts = {role: _count_frames(self.headers[name], role) for role, name in names.items()}
        colour_header = self.headers[names["colour"]]
        is_encoded = _is_encoded(colour_header) or self._has_padded_images(names["colour"])
        frame_count = colour_header.shape[0] if is_encoded else counts["colour"]
        matching_roles = {
            role for role in names if counts[role] == frame_count or (counts[role], frame_count) == (1, None)
        }
        require(
            "depth" in matching_roles,
            f"{self.path}: {names['colour']} of shape {colour_header.shape} and {names['depth']} of shape "
            f"{self.headers[names['depth']].shape} have different frame counts. Store frames along the first axis.",
        )
        names = {role: name for role, name in names.items() if role == "colour" or role in matching_roles}
        return CameraArrays(names, frame_count, is_encoded)

    def _read_value(self, name: str) -> np.ndarray:
        return np.asarray(self.attributes[name]) if name in self.attributes else read_container_array(self.path, name)

    def _find_companion(self, colour_name: str, keywords: frozenset[str], shapes: list[tuple[int, ...]]) -> str | None:
        """The array or attribute that has one of `keywords` and `shapes`, and names the camera or one of its groups."""
        camera_words = set(get_camera_key(colour_name).split())
        candidates = []
        for name, shape, words in self._companions:
            remaining_words = words - keywords - GENERIC_WORDS
            if shape in shapes and words & keywords and remaining_words <= camera_words:
                candidates.append((parse_heading(name).role != "depth", len(remaining_words), name))
        # A depth camera's own values apply only in the absence of the colour camera's, so they rank last.
        return max(candidates)[2] if candidates else None

    def read_intrinsics(self, arrays: CameraArrays) -> np.ndarray | None:
        """(N, 3, 3) pixels, where N is 1 or the frame count."""
        frame_axes = ((), (1,), (arrays.frame_count or 1,))
        shapes = [(*axis, *shape) for axis in frame_axes for shape in INTRINSICS_SHAPES]
        name = self._find_companion(arrays.names["colour"], INTRINSICS_WORDS, shapes)
        if name is None:
            return None
        values = self._read_value(name)
        require(values.dtype.kind in "iuf", f"{name} in {self.path} must hold numbers, got {values.dtype}.")
        if values.shape[-1] == 9:
            values = values.reshape(-1, 3, 3)
        is_matrix = values.shape[-1] == 3 or (values.shape[-2:] == (4, 4) and not values[..., 1, 0].any())
        if is_matrix:
            matrices = values[..., :3, :3].reshape(-1, 3, 3).astype(np.float64)
            return matrices if matrices[:, :2, 2].any() else matrices.transpose(0, 2, 1)
        return np.array([[[fx, 0, cx], [0, fy, cy], [0, 0, 1]] for fx, fy, cx, cy in values.reshape(-1, 4)])

    def read_times_s(self, arrays: CameraArrays) -> np.ndarray | None:
        """Integer timestamps have no conventional unit, and are not used."""
        name = self._find_companion(arrays.names["colour"], TIME_WORDS, [(arrays.frame_count or 0,)])
        values = None if name is None else self._read_value(name)
        return values if values is not None and values.dtype.kind == "f" and values.max(initial=0) < 1e11 else None

    def read_unit(self, arrays: CameraArrays) -> DepthUnit | None:
        """The unit that an attribute of the depth array, or a scalar in a group above it, states."""
        depth_name = arrays.names["depth"]
        keys = {f"{depth_name}/{key.removeprefix('depth_')}": key for key in UNIT_KEYS}
        keys |= {join_path(group, key): key for group in iter_ancestors(depth_name) for key in UNIT_KEYS}
        for name, key in keys.items():
            if name in self.attributes or (name in self.headers and self.headers[name].shape in ((), (1,))):
                value = next(iter(self._read_value(name).ravel().tolist()), "")
                text = value.decode(errors="replace") if isinstance(value, bytes) else value
                if units := parse_stated_units(f"{key}: {text}", self.path):
                    return units[0]
        return None
