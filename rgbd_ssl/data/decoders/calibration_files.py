"""The cameras and extrinsics in one calibration file: ROS, OpenCV, Open3D, RealSense, Kalibr, EuRoC or plain keys."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import numpy as np

from rgbd_ssl.console import logger
from rgbd_ssl.data.decoders.calibration import parse_intrinsics
from rgbd_ssl.data.decoders.calibration_documents import parse_document
from rgbd_ssl.data.decoders.calibration_extrinsics import (
    OTHER_FRAME_WORDS,
    convert_transform,
    is_from_depth,
    is_rig_transform,
    read_transform,
)
from rgbd_ssl.data.decoders.calibration_fields import (
    COLOUR_WORDS,
    DEPTH_WORDS,
    INFRARED_WORDS,
    ROLE_WORDS,
    Field,
    Words,
    iter_fields,
    split_key,
)
from rgbd_ssl.data.decoders.sidecars import read_sidecar_text
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.geometry.calibration import Camera, Size, check_transform
from rgbd_ssl.geometry.distortion import MAX_COEFFICIENT_COUNTS, normalise_model_name

MAX_FILE_BYTES = 4_000_000
REALSENSE_MODELS = ("none", "modified_brown_conrady", "inverse_brown_conrady", "ftheta", "brown_conrady", "equidistant")
"""By the value of rs2_distortion."""
COEFFICIENT_KEYS = ("k 1", "k 2", "p 1", "p 2", "k 3", "k 4", "k 5", "k 6")
FISHEYE_COEFFICIENT_KEYS = ("k 1", "k 2", "k 3", "k 4")
GENERIC_WORDS = ROLE_WORDS | frozenset(
    re.findall(
        r"\w+",
        "cam camera cameras calib calibration intrinsic intrinsics extrinsic extrinsics info param params parameters "
        "meta metadata config sensor stream image images img frame frames raw data header k matrix distortion to from "
        "transform transformation aligned registered",
    )
)
"""Words that identify neither a camera nor a frame."""
_CAMERA_KINDS = ("fx", "matrix", "principal_point", "other_intrinsics")
_TRANSFORM_KINDS = ("transform", "rotation", "quaternion", "translation", "translation_axis")
_CALIBRATION_KEY = re.compile(
    r"intrinsic|extrinsic|cam(?:era)?_?mat|translation|focal|ppx|depth_?(?:to|2)|(?:to|2)_?depth|opencv-matrix"
    r"""|(?<![a-z0-9+/])(?:fx|fu|fl_x|k|mtx)(?:_\w{1,8})?["']?[ \t]*[:=>]""",
    re.IGNORECASE,
)
_MATRIX_TEXT = re.compile(r"[-+0-9.eE\s,;\[\]]+")

type Role = Literal["colour", "depth", "infrared", "extrinsics", "unknown"]


@dataclass(frozen=True, eq=False)
class CalibrationEntry:
    role: Role
    name: Words
    """What distinguishes the entry from others of its role: a camera's or a frame's name."""
    path: Path
    camera: Camera | None = None
    rectified_camera: Camera | None = None
    """The camera of images that were rectified with this calibration, from ROS's projection matrix."""
    transform: np.ndarray | None = None
    """(4, 4), metres. For a camera, from the rig's frame to its own; for extrinsics, from depth to colour."""
    is_direction_stated: bool = True


def get_name(words: Words, is_frame: bool = False) -> Words:
    """`words` without the generic ones. Unless `is_frame`, cam0 stays distinct from the frame 0."""
    text = " ".join(words)
    if not is_frame:
        text = re.sub(r"\bcam(?:era)?s? (\d)\b", r"cam\1", text)
    return tuple(word for word in text.split() if word not in GENERIC_WORDS)


def get_role(words: Words) -> Role:
    is_colour = not COLOUR_WORDS.isdisjoint(words)
    is_depth = not DEPTH_WORDS.isdisjoint(words)
    if is_colour == is_depth or (is_depth and not {"aligned", "registered"}.isdisjoint(words)):
        return "infrared" if not is_depth and not INFRARED_WORDS.isdisjoint(words) else "unknown"
    return "colour" if is_colour else "depth"


def read_calibration_file(path: Path, is_intrinsics: bool = False) -> list[CalibrationEntry]:
    """Empty if the file holds no calibration. Raises if it holds an invalid one.

    Bare numbers could be a pose, so they count only if `is_intrinsics` or if the path says so.
    """
    size = path.stat().st_size
    require(size <= MAX_FILE_BYTES, f"{path} has {size} bytes, and a calibration file may have {MAX_FILE_BYTES}.")
    try:
        text = read_sidecar_text(path).lstrip("\n")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    file_words = split_key(path.stem)
    if _MATRIX_TEXT.fullmatch(re.sub(r"#.*", "", text)):
        path_words = {*split_key(path.parent.name), *file_words}
        is_named = path_words & {"intrinsic", "intrinsics", "k"} and not path_words & {
            "pose",
            "extrinsic",
            "extrinsics",
        }
        if not is_intrinsics and not is_named:
            return []
        camera = Camera(parse_intrinsics(text, path).numpy())
        return [CalibrationEntry(get_role(file_words), get_name(file_words), path, camera)]
    if not _CALIBRATION_KEY.search(f"{path.name}\n{text}"):
        return []
    document = parse_document(text, path)
    try:
        fields = list(iter_fields(document))
        return [*_read_cameras(fields, path), *_read_extrinsics(fields, path)]
    except (InputError, np.linalg.LinAlgError) as error:
        raise InputError(f"In {path}: {error}") from error


def _read_cameras(fields: list[Field], path: Path) -> Iterator[CalibrationEntry]:
    groups: defaultdict[tuple[Role, Words], dict[str, Field]] = defaultdict(dict)
    labels: defaultdict[Words, Words] = defaultdict(tuple)
    for field in fields:
        name = get_name(field.context)
        if field.kind in ("matrix", "distortion") and field.key[-1].isdigit():  # M1 and D1 of OpenCV's stereo sample.
            name += (f"cam{field.key[-1]}",)
        if field.kind == "label":
            labels[name] += split_key(field.value)
        role = get_role(field.context)
        if name[:1] == ("rectified",) and name[-1].isdigit():  # The RealSense Viewer's table of depth resolutions.
            role = "depth"
        groups[role, name][field.key if field.kind in ("coefficient", "roi") else field.kind] = field
    file_words = split_key(path.stem)
    chain_transform = np.eye(4)
    for (role, name), camera_fields in groups.items():
        if camera_fields.keys().isdisjoint(_CAMERA_KINDS):
            continue
        # A camera inherits values such as the image size, but none that belong to another camera.
        parents = (groups.get((parent_role, ()), {}) for parent_role in ("unknown", role))
        shared_fields = [parent for parent in parents if parent.keys().isdisjoint(_CAMERA_KINDS)]
        group = {key: field for parent in (*shared_fields, camera_fields) for key, field in parent.items()}
        if missing_names := _list_missing_intrinsics(group):
            logger.warning(f"A camera in {path} has no number for {', '.join(missing_names)}, so it is not used.")
            continue
        camera = _create_camera(group)
        if camera is None:
            continue
        if "previous_to_camera" in group:
            chain_transform = convert_transform(group["previous_to_camera"].value) @ chain_transform
        transform = chain_transform if "previous_to_camera" in group or name == ("cam0",) else None
        if "camera_to_body" in group:
            transform = np.linalg.inv(convert_transform(group["camera_to_body"].value))
        elif "body_to_camera" in group:
            transform = convert_transform(group["body_to_camera"].value)
        if transform is not None:
            check_transform(transform)
        roles = (role, get_role(file_words), get_role(labels[name]))
        role = next((candidate for candidate in roles if candidate != "unknown"), "unknown")
        if role == "infrared" and re.search(r"\b(?:infra|infrared|ir) 2\b", " ".join(labels[name])):
            continue  # A stereo camera's depth is in the frame of its first imager.
        if "file" in camera_fields and name:
            name = get_name(split_key(Path(camera_fields["file"].value).stem), is_frame=True)
        rectified = (
            _create_camera({"matrix": group["projection"]} | _select_size(group)) if "projection" in group else None
        )
        yield CalibrationEntry(role, name or get_name(file_words), path, camera, rectified, transform)


def _list_missing_intrinsics(group: dict[str, Field]) -> list[str]:
    alternatives = {"fx": "focal_length", "fy": "focal_length", "cx": "principal_point", "cy": "principal_point"}
    return [
        name
        for name, alternative in alternatives.items()
        if group.keys().isdisjoint({name, alternative, "matrix", "other_intrinsics"})
    ]


def _select_size(group: dict[str, Field]) -> dict[str, Field]:
    return {key: field for key, field in group.items() if field.kind in ("width", "height", "size", "roi")}


def _create_camera(group: dict[str, Field]) -> Camera | None:
    """None for the zeros that ROS and RealSense write for an uncalibrated camera."""
    values = {key: field.value for key, field in group.items()}
    require(
        "other_intrinsics" not in values,
        f"The camera model {values.get('projection_model')!r} is not a pinhole. Calibrate as pinhole, or rectify.",
    )
    matrix = _read_matrix(values)
    if matrix[0, 0] == 0:
        return None
    size = _read_size(values, matrix)
    model = values.get("model", "")
    if not isinstance(model, str):
        model = dict(enumerate(REALSENSE_MODELS)).get(model.item(), str(model))
    model = normalise_model_name(model)
    if model not in MAX_COEFFICIENT_COUNTS and re.search(r"\d{3}", model):  # A device's name, such as D435.
        model = "plumb_bob"
    projection_model = normalise_model_name(values.get("projection_model", ""))
    if model == "plumb_bob" and projection_model in MAX_COEFFICIENT_COUNTS:
        model = projection_model
    names = FISHEYE_COEFFICIENT_KEYS if model == "equidistant" else COEFFICIENT_KEYS
    distortion = values.get("distortion", np.array([np.ravel(values.get(name, 0))[0] for name in names]))

    # ROS states the calibration of the whole sensor. Binning is a resize, which the image size shows.
    roi = {key: field.value.item() for key, field in group.items() if field.kind == "roi"}
    if roi.get("roi width") and roi.get("roi height"):
        matrix[:2, 2] -= roi.get("roi x offset", 0), roi.get("roi y offset", 0)
        size = (roi["roi height"], roi["roi width"])
    return Camera(matrix, size, tuple(distortion.ravel()), model)


def _read_matrix(values: dict[str, np.ndarray]) -> np.ndarray:
    elements = values.get("matrix")
    if elements is not None and elements.size > 4:
        matrix = elements.reshape(4 if elements.size == 16 else 3, -1)[:3, :3]
        return (matrix.T if matrix[2, :2].any() else matrix).copy()  # Open3D and MATLAB store the transpose.
    if elements is None:
        scalars: dict[str, float] = {name: values[name].item() for name in ("fx", "fy", "cx", "cy") if name in values}
        for name, keys in (("focal_length", ("fx", "fy")), ("principal_point", ("cx", "cy"))):
            if name in values:
                scalars = dict(zip(keys, np.resize(values[name], 2), strict=True)) | scalars
        elements = np.array([scalars[name] for name in ("fx", "fy", "cx", "cy")])
    fx, fy, cx, cy = elements.ravel()
    return np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]])


def _read_size(values: dict[str, np.ndarray], matrix: np.ndarray) -> Size | None:
    if "width" in values and "height" in values:
        return values["height"].item(), values["width"].item()
    if "size" not in values:
        return None
    # Most tools write (width, height) and NumPy's shape is (height, width), so the principal point decides.
    width, height = values["size"].ravel()
    return (width, height) if (width - height) * (matrix[0, 2] - matrix[1, 2]) < 0 else (height, width)


def _read_extrinsics(fields: list[Field], path: Path) -> Iterator[CalibrationEntry]:
    groups: defaultdict[tuple[Role, Words, bool | None], list[Field]] = defaultdict(list)
    file_words = split_key(path.stem)
    labels = tuple(word for field in fields if field.kind == "label" for word in split_key(field.value))
    for field in fields:
        if field.kind in _TRANSFORM_KINDS and OTHER_FRAME_WORDS.isdisjoint((*field.words, *file_words)):
            directions = map(is_from_depth, (field.words, file_words, labels if "to" in labels else ()))
            direction = next((direction for direction in directions if direction is not None), None)
            name = tuple(word for word in get_name(field.context) if word not in ("t", "r"))
            groups[get_role(field.context), name, direction].append(field)
    # The SDK's own names, or the Extrinsics message of its ROS driver.
    is_realsense = any(field.key == "ppx" for field in fields) or labels[-1:] == ("extrinsics",)
    is_realsense |= {field.key for field in fields if field.kind != "label"} == {"rotation", "translation"}
    transforms = {key: read_transform(group, is_realsense) for key, group in groups.items()}
    for (role, name, direction), transform in transforms.items():
        if transform is None:
            continue
        if direction is None:
            # With a transform for each camera, both are from the world, as in OpenCV.
            other = transforms.get(("depth" if role == "colour" else "colour", name, None))
            if other is not None and role == "depth":
                continue
            if other is not None and role == "colour":
                transform = transform @ np.linalg.inv(other)
            if not is_rig_transform(transform):
                continue
        check_transform(transform)
        entry = CalibrationEntry("extrinsics", name or get_name(file_words), path, transform=transform)
        if direction is False:
            entry = replace(entry, transform=np.linalg.inv(transform))
        yield replace(entry, is_direction_stated=direction is not None)
