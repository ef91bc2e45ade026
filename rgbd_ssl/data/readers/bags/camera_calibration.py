"""A camera's calibration and depth unit from the messages of a bag."""

import posixpath
import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from rgbd_ssl.data.decoders.units import PLAUSIBLE_MEDIAN_M, DepthUnit
from rgbd_ssl.data.readers.bags.bag import Bag, Topic
from rgbd_ssl.data.readers.bags.topic_selection import ImageTopic
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.geometry.registration import Calibration, Camera

REALSENSE_TOPIC = re.compile(r"(?P<stream>(?P<sensor>/device_\d+/sensor_\d+)/\w+)/image/data")
MAX_TRANSFORM_MESSAGES = 100
MIN_AXIS_COSINE = 0.5
"""Optical axes further apart show that a frame id names the camera's body instead of its optical frame."""

type TransformTree = dict[str, tuple[str, np.ndarray]]
"""By frame id: its parent, and the (4, 4) transform of points into the parent."""


def read_calibration(bag: Bag, colour: ImageTopic, depth: ImageTopic) -> tuple[Calibration, list[str]]:
    """The calibration, and a note if depth has to be assumed to be registered."""
    colour_camera = _read_camera(bag, colour)
    depth_camera = _read_camera(bag, depth)
    is_realsense = REALSENSE_TOPIC.fullmatch(depth.name)
    has_same_frame = colour.frame_id == depth.frame_id and not is_realsense
    if depth.is_registered or (has_same_frame and not (colour_camera and depth_camera)):
        return Calibration(colour_camera or (depth_camera if depth.size == colour.size else None)), []
    if not colour_camera or not depth_camera:
        name = depth.name if colour_camera else colour.name
        note = f"{bag.path} has no CameraInfo for {name}, so {depth.name} is assumed to be registered to colour."
        return Calibration(colour_camera), [note]
    transform: np.ndarray | None = np.eye(4)
    if is_realsense:
        transform = _read_realsense_extrinsics(bag, colour, depth)
    elif not has_same_frame:
        transform = _find_static_transform(bag, depth.frame_id, colour.frame_id)
    notes = []
    if transform is None or not np.isfinite(transform).all() or transform[2, 2] < MIN_AXIS_COSINE:
        transform = None
        notes.append(
            f"{bag.path} has no static transform between the optical frames of {depth.name} and {colour.name}, "
            "so both are assumed to have the same pose. Record /tf_static for an exact registration."
        )
    return Calibration(colour_camera, depth_camera, transform), notes


def _find_camera_info(bag: Bag, image: ImageTopic) -> Topic | None:
    """By image_transport's naming convention, or else the only one with the image's frame id."""
    topics = {topic.name: topic for topic in bag.find_topics("CameraInfo")}
    if match := REALSENSE_TOPIC.fullmatch(image.name):
        return topics.get(f"{match['stream']}/info/camera_info")
    base_name = re.sub(r"/compressed(Depth)?$", "", image.name)
    for name in (f"{base_name}/camera_info", posixpath.join(posixpath.dirname(base_name), "camera_info")):
        if name in topics:
            # Colour and depth in one namespace share the name of this topic, but not its frame.
            frame_id = topics[name].read_message(0).header.frame_id.strip("/")
            if frame_id in ("", image.frame_id) or {"depth", "rgb", "color"} & set(name.split("/")):
                return topics[name]
    matches = [topic for topic in topics.values() if topic.read_message(0).header.frame_id.strip("/") == image.frame_id]
    if len(matches) > 1:
        matches = [topic for topic in matches if ("depth" in topic.name.lower()) == image.is_depth]
    if len(matches) == 1:
        return matches[0]
    return None if image.is_depth else topics.get(posixpath.join(posixpath.dirname(base_name), "camera_info"))


def _read_camera(bag: Bag, image: ImageTopic) -> Camera | None:
    topic = _find_camera_info(bag, image)
    if topic is None:
        return None
    info = topic.read_message(0)
    fields = {name.lower(): value for name, value in vars(info).items()}  # ROS 1 spells D, K and P in upper case.
    intrinsics = np.array(fields["k"], np.float64).reshape(3, 3)
    distortion = tuple(fields["d"].tolist())
    if image.words & {"rect", "rectified"}:
        distortion = ()
        if fields["p"][0]:
            intrinsics = np.array(fields["p"], np.float64).reshape(3, 4)[:, :3].copy()
    if not intrinsics[0, 0]:  # An uncalibrated camera.
        return None
    size = (info.height, info.width) if info.height and info.width else image.size
    if size != image.size:
        binning = np.array([info.binning_x or 1, info.binning_y or 1])
        intrinsics[:2, 2] -= (info.roi.x_offset, info.roi.y_offset)
        intrinsics[:2] /= binning[:, None]
        size = (int((info.roi.height or size[0]) // binning[1]), int((info.roi.width or size[1]) // binning[0]))
    try:
        return Camera(intrinsics, size, distortion, info.distortion_model)
    except InputError as error:
        raise InputError(f"{topic.name} in {bag.path}: {error}") from error


def _convert_transform(transform: Any) -> np.ndarray:
    from scipy.spatial.transform import Rotation

    quaternion = [getattr(transform.rotation, axis) for axis in "xyzw"]
    matrix = np.eye(4)
    matrix[:3, :3] = Rotation.from_quat(quaternion).as_matrix() if 0 < np.linalg.norm(quaternion) < np.inf else np.nan
    matrix[:3, 3] = [getattr(transform.translation, axis) for axis in "xyz"]
    return matrix


def _read_realsense_extrinsics(bag: Bag, colour: ImageTopic, depth: ImageTopic) -> np.ndarray | None:
    """The topic STREAM/tf/GROUP has the transform from the group's reference stream into STREAM."""
    colour_prefix, depth_prefix = (f"{image.name.removesuffix('/image/data')}/tf/" for image in (colour, depth))
    for name, topic in bag.topics.items():
        if name.startswith(colour_prefix) and (
            depth_topic := bag.topics.get(name.replace(colour_prefix, depth_prefix))
        ):
            reference_to_depth = _convert_transform(depth_topic.read_message(0))
            return _convert_transform(topic.read_message(0)) @ np.linalg.inv(reference_to_depth)
    return None


def _read_tree(topics: Iterable[Topic], window: slice) -> TransformTree:
    return {
        stamped.child_frame_id.strip("/"): (stamped.header.frame_id.strip("/"), _convert_transform(stamped.transform))
        for topic in topics
        for index in range(len(topic))[window]
        for stamped in topic.read_message(index).transforms
    }


def _list_ancestors(tree: TransformTree, frame_id: str) -> dict[str, np.ndarray]:
    """The transform from `frame_id` into itself and into each ancestor, nearest first."""
    ancestors = {frame_id: np.eye(4)}
    while frame_id in tree and tree[frame_id][0] not in ancestors:
        parent, transform = tree[frame_id]
        ancestors[parent] = transform @ ancestors[frame_id]
        frame_id = parent
    return ancestors


def _look_up_transform(tree: TransformTree, source: str, target: str) -> np.ndarray | None:
    target_ancestors = _list_ancestors(tree, target)
    for frame_id, transform in _list_ancestors(tree, source).items():
        if frame_id in target_ancestors:
            return np.linalg.inv(target_ancestors[frame_id]) @ transform
    return None


def _find_static_transform(bag: Bag, source: str, target: str) -> np.ndarray | None:
    """From tf_static, or from tf if it is the same at the start, middle and end: older drivers publish it there."""
    topics = bag.find_topics("TFMessage", "tfMessage")
    dynamic_topics = [topic for topic in topics if not topic.name.endswith("tf_static")]
    static_topics = [topic for topic in topics if topic.name.endswith("tf_static")]
    static_tree = _read_tree(static_topics, slice(MAX_TRANSFORM_MESSAGES))
    transform = _look_up_transform(static_tree, source, target)
    if transform is not None or not dynamic_topics:
        return transform
    message_count = max(map(len, dynamic_topics))
    window_size = min(MAX_TRANSFORM_MESSAGES, -(-message_count // 3))
    transforms = [
        _look_up_transform(_read_tree(dynamic_topics, slice(start, start + window_size)) | static_tree, source, target)
        for start in (0, (message_count - window_size) // 2, message_count - window_size)
    ]
    matches = [transform for transform in transforms if transform is not None]
    return matches[0] if matches and np.allclose(matches, matches[0], atol=1e-4) else None


def read_depth_unit(bag: Bag, depth: ImageTopic) -> DepthUnit | None:
    """RealSense's Depth Units option, or else REP 118: 16UC1 is millimetres and 32FC1 is metres."""
    if match := REALSENSE_TOPIC.fullmatch(depth.name):
        metres_per_unit = _read_realsense_unit(bag, match["sensor"])
        if metres_per_unit is None:
            return None
        require(0 < metres_per_unit <= 1, f"{bag.path} states Depth Units of {metres_per_unit} m. Replace the file.")
        units_per_metre = float(f"{1 / metres_per_unit:.6g}")  # The option is a float32.
        return "mm" if units_per_metre == 1000 else units_per_metre
    if depth.encoding == "32fc1":
        # Some drivers publish floats in millimetres. Inferring the unit then reports the contradiction.
        return "m" if depth.median <= PLAUSIBLE_MEDIAN_M["m"][1] else None
    return "mm" if depth.encoding == "16uc1" else None


def _read_realsense_unit(bag: Bag, sensor: str) -> float | None:
    for name in ("Depth Units", "Depth_Units"):
        if topic := bag.topics.get(f"{sensor}/option/{name}/value"):
            return topic.read_message(-1).data
    if topic := bag.topics.get(f"{sensor}/property"):  # File version 2.
        for message in map(topic.read_message, range(len(topic))):
            if message.key == "Depth Units" and re.fullmatch(r"[0-9]*\.?[0-9]+", message.value):
                return float(message.value)
    return None
