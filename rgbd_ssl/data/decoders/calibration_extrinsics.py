"""The transform between the depth camera and the colour camera, from a document's fields."""

import numpy as np

from rgbd_ssl.data.decoders.calibration_fields import COLOUR_WORDS, DEPTH_WORDS, INFRARED_WORDS, Field, Words

MIN_MILLIMETRE_BASELINE = 5.0
"""A longer translation is in millimetres, as OpenCV's and Azure Kinect's usually are."""
MAX_UNNAMED_BASELINE_M = 0.5
MAX_UNNAMED_ROTATION_DEG = 20.0
"""A transform that names no cameras and exceeds these is a pose in the world."""
OTHER_FRAME_WORDS = frozenset(
    {"world", "base", "body", "imu", "pose", "robot", "gyro", "accel", "lidar", "map", "hand"}
)


def convert_transform(values: np.ndarray) -> np.ndarray:
    """(4, 4) from 12 or 16 values. The position of 0 0 0 1 shows whether 16 are in column-major order."""
    if values.size == 12:
        return np.vstack([values.reshape(3, 4), [0, 0, 0, 1]])
    matrix = values.reshape(4, 4)
    return (matrix.T if matrix[3, :3].any() else matrix).copy()


def _convert_quaternion(vector: np.ndarray, scalar: float) -> np.ndarray:
    cross = np.cross(np.eye(3), vector)
    return np.eye(3) + 2 * (scalar * cross + cross @ cross) / (scalar**2 + vector @ vector or np.nan)


def _read_rotation(fields: dict[str, Field], components: dict[str, float], is_realsense: bool) -> np.ndarray | None:
    if "rotation" not in fields:
        quaternion = [components.get(f"quaternion {axis}", np.nan) for axis in "xyzw"]
        return _convert_quaternion(np.array(quaternion[:3]), quaternion[3]) if "quaternion" in fields else None
    values = fields["rotation"].value
    if values.size == 3:  # A Rodrigues vector.
        angle = np.linalg.norm(values)
        return _convert_quaternion(values.ravel() * np.sinc(angle / (2 * np.pi)) / 2, np.cos(angle / 2))
    # rs2_extrinsics holds its rotation as 9 values in column-major order.
    is_column_major = values.ndim == 1 and (is_realsense or "colmajor" in fields["rotation"].key)
    return values.reshape(3, 3).T if is_column_major else values.reshape(3, 3)


def read_transform(group: list[Field], is_realsense: bool) -> np.ndarray | None:
    """(4, 4) in metres, in the file's own direction, or None if the fields of `group` hold no complete transform."""
    fields = {field.kind: field for field in group}
    components = {f"{field.kind} {field.key[-1]}": field.value.item() for field in group if field.value.size == 1}
    if "transform" in fields:
        transform = convert_transform(fields["transform"].value)
    else:
        rotation = _read_rotation(fields, components, is_realsense)
        if rotation is None or not fields.keys() & {"translation", "translation_axis"}:
            return None
        transform = np.eye(4)
        transform[:3, :3] = rotation
        axes = [components.get(f"translation_axis {axis}", np.nan) for axis in "xyz"]
        transform[:3, 3] = fields["translation"].value.ravel() if "translation" in fields else axes
    states_millimetres = any("mm" in field.words for field in group)
    if states_millimetres or np.linalg.norm(transform[:3, 3]) >= MIN_MILLIMETRE_BASELINE:
        transform[:3, 3] /= 1000
    return transform


def is_from_depth(words: Words) -> bool | None:
    """Whether a name maps depth to colour: true for `depth_to_color` and `T_color_depth`. None if it does not say."""
    colour_indices = [index for index, word in enumerate(words) if word in COLOUR_WORDS]
    depth_indices = [index for index, word in enumerate(words) if word in DEPTH_WORDS | INFRARED_WORDS]
    if not colour_indices or not depth_indices:
        return None
    first, last = sorted((colour_indices[-1], depth_indices[-1]))
    is_depth_first = first == depth_indices[-1]
    if "to" in words[first:last]:
        return is_depth_first
    if "from" in words[first:last] or {"t", "r"} & {*words[max(0, first - 1) : last]}:
        return not is_depth_first
    return None


def is_rig_transform(transform: np.ndarray) -> bool:
    cosine = (np.trace(transform[:3, :3]) - 1) / 2
    baseline_m = np.linalg.norm(transform[:3, 3])
    return bool(baseline_m <= MAX_UNNAMED_BASELINE_M and cosine >= np.cos(np.radians(MAX_UNNAMED_ROTATION_DEG)))
