"""3D boxes drawn in a point cloud with labelCloud or SUSTechPOINTS, one file per frame."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rgbd_ssl.data.decoders.omni3d import translate_field_errors
from rgbd_ssl.errors import require
from rgbd_ssl.files import contains_words, read_json, read_text

LABEL_CLOUD = "labelCloud"
SUSTECH = "SUSTechPOINTS"
LABEL_CLOUD_CONFIG = "_classes.json"
MAX_RADIANS = math.pi + 1e-3


class CloudBox(NamedTuple):
    """In metres, in the point cloud's frame."""

    class_name: str
    centre: np.ndarray
    size: np.ndarray
    rotation: np.ndarray
    """(3, 3), object to cloud."""


def detect_tool(path: Path) -> str | None:
    """The tool that wrote the JSON file `path`, if it holds a box."""
    if contains_words(path, '"obj_type"', '"position"', '"scale"'):
        return SUSTECH
    has_box = contains_words(path, '"centroid"', '"rotations"') or contains_words(path, '"vertices"', '"filename"')
    return LABEL_CLOUD if has_box and contains_words(path, '"objects"') else None


def read_label_cloud_format(directory: Path) -> str | None:
    """centroid_abs, centroid_rel, vertices, kitti or kitti_untransformed, if labelCloud's settings state it."""
    path = directory / LABEL_CLOUD_CONFIG
    if not path.is_file():
        return None
    with translate_field_errors(path, "labelCloud's class list"):
        return str(read_json(path).get("format"))


def read_cloud_boxes(paths: Sequence[Path], tool: str) -> dict[Path, list[CloudBox]]:
    """The boxes of each of `paths`, which are in one directory."""
    label_format = read_label_cloud_format(paths[0].parent)
    boxes = {}
    objects = {}
    for path in paths:
        with translate_field_errors(path, f"a label file of {tool}"):
            if path.suffix == ".txt":
                lines = filter(str.strip, read_text(path).splitlines())
                boxes[path] = [_parse_kitti_line(line, label_format == "kitti") for line in lines]
                continue
            content = read_json(path)
            if tool == SUSTECH:
                boxes[path] = list(map(_parse_sustech_box, content["objs"] if isinstance(content, dict) else content))
            else:
                objects[path] = [(entry, _parse_axes(entry.get("rotations"))) for entry in content["objects"]]
    angles = np.array([angles for entries in objects.values() for _, angles in entries])
    radians_per_unit = _resolve_angle_unit(angles, label_format, paths[0].parent)
    for path, entries in objects.items():
        with translate_field_errors(path, f"a label file of {tool}"):
            boxes[path] = [_parse_label_cloud_box(entry, angles * radians_per_unit) for entry, angles in entries]
    return boxes


def _resolve_angle_unit(angles: np.ndarray, label_format: str | None, directory: Path) -> float:
    """Radians per stored unit. labelCloud writes degrees in [0, 360) or radians in [-π, π], in the same fields."""
    if label_format == "centroid_abs" or (np.abs(angles) > MAX_RADIANS).any():
        return math.pi / 180
    require(
        label_format == "centroid_rel" or (angles < 0).any() or not angles.any(),
        f"The rotations in {directory} are either degrees or radians. Put labelCloud's {LABEL_CLOUD_CONFIG} there, or "
        'write one with {"format": "centroid_abs"} for degrees or "centroid_rel" for radians.',
    )
    return 1.0


def _parse_axes(fields: dict[str, Any] | None, names: Sequence[str] = "xyz") -> np.ndarray:
    return np.zeros(3) if fields is None else np.array([float(fields[name]) for name in names])


def _create_rotation(axis: int, angle: float) -> np.ndarray:
    rotation = np.eye(3)
    plane = [(axis + 1) % 3, (axis + 2) % 3]
    rotation[np.ix_(plane, plane)] = [[math.cos(angle), -math.sin(angle)], [math.sin(angle), math.cos(angle)]]
    return rotation


def _parse_sustech_box(entry: dict[str, Any]) -> CloudBox:
    pose = entry.get("psr", entry)
    about_x, about_y, about_z = map(_create_rotation, range(3), _parse_axes(pose["rotation"]))
    return CloudBox(
        entry["obj_type"], _parse_axes(pose["position"]), _parse_axes(pose["scale"]), about_x @ about_y @ about_z
    )


def _parse_label_cloud_box(entry: dict[str, Any], angles: np.ndarray) -> CloudBox:
    if "vertices" in entry:
        vertices = np.array(entry["vertices"], float).reshape(8, 3)
        edges = vertices[[3, 1, 4]] - vertices[0]
        size = np.linalg.norm(edges, axis=1)
        return CloudBox(entry["name"], vertices.mean(0), size, edges.T / size.clip(1e-9))
    about_x, about_y, about_z = map(_create_rotation, range(3), angles)
    size = _parse_axes(entry["dimensions"], ("length", "width", "height"))
    return CloudBox(entry["name"], _parse_axes(entry["centroid"]), size, about_z @ about_y @ about_x)


def _parse_kitti_line(line: str, is_transformed: bool) -> CloudBox:
    """Transformed, a box is in the camera frame and located by its bottom face; labelCloud's yaw is KITTI's plus π."""
    fields = line.split()
    height, width, length, x, y, z, yaw = map(float, fields[-7:])
    class_name = " ".join(fields[:-14])
    if is_transformed:
        centre = np.array([x, y - height / 2, z])
        return CloudBox(class_name, centre, np.array([length, height, width]), _create_rotation(1, yaw - math.pi))
    return CloudBox(class_name, np.array([x, y, z]), np.array([length, width, height]), _create_rotation(2, yaw))


def read_extrinsic(path: Path) -> np.ndarray:
    """(4, 4) cloud to camera, from SUSTechPOINTS' `calib/camera/NAME.json`."""
    with translate_field_errors(path, 'JSON with "extrinsic", a row-major 4×4 matrix from the cloud to the camera'):
        content = read_json(path)
        extrinsic = np.array(content["extrinsic"], float).reshape(4, 4)
        return np.reshape(content["rect"], (4, 4)) @ extrinsic if content.get("rect") else extrinsic
