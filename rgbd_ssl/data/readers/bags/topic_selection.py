"""Grouping a bag's image topics into cameras."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rgbd_ssl.data.decoders.ros_images import decode_image_message, get_encoding
from rgbd_ssl.data.decoders.units import subsample_measured
from rgbd_ssl.data.readers.bags.bag import Bag, Topic, translate_read_errors
from rgbd_ssl.data.readers.recording import CAMERAS_OPTION, select_cameras
from rgbd_ssl.errors import InputError, UnreadableFileError

_STREAM_WORD = re.compile(
    r"images?|img|raw|rect|rectified|colou?r|rgb|bgr|mono|gr[ae]y|depth|aligned|registered|to|hw|sw|data|stereo"
    r"|compressed|compresseddepth|filtered|ir\d?|infra\d?|infrared"
)
_AUXILIARY_WORD = re.compile(
    r"ir\d?|infra\d?|infrared|confidence|conf|disparity|amplitude|intensity|noise|reflec\w*|nearir|signal|thermal"
    r"|labels?|masks?|seg|segmentation|semantic|instance|normals?|debug|overlay|annotated|colou?ri[sz]ed"
)
_REGISTERED_NAME = re.compile(r"aligned|(?<!un)registered|depth_to_(rgb|colou?r)")
_REALSENSE_STREAM = re.compile(r"sensor_\d+/([a-z]+)_\d+")


@dataclass
class ImageTopic:
    topic: Topic
    frame_id: str
    encoding: str
    size: tuple[int, int]
    is_depth: bool
    is_grey: bool
    median: float
    """Of the first image's stored depth; 0 for colour."""

    @property
    def name(self) -> str:
        return self.topic.name

    @property
    def components(self) -> list[str]:
        return _REALSENSE_STREAM.sub(r"\1", self.name.lower()).strip("/").split("/")

    @property
    def words(self) -> set[str]:
        return {word for component in self.components for word in component.split("_")}

    @property
    def camera_words(self) -> set[str]:
        return {word for word in self.words if not _STREAM_WORD.fullmatch(word)}

    @property
    def camera(self) -> str:
        return "/".join(name for name in self.components if self.camera_words & set(name.split("_"))) or "camera"

    @property
    def is_registered(self) -> bool:
        return bool(_REGISTERED_NAME.search(self.name.lower().replace("unaligned", "")))

    @property
    def is_auxiliary(self) -> bool:
        """Whether the name denotes infrared, labels or a visualisation, which are used only if selected."""
        stream_words = {word for component in self.components[-3:] for word in component.split("_")}
        is_depth_image = not self.is_depth and re.search(r"depth(?!_?(cam|sensor|ai))", self.name.lower())
        has_colour_namespace = {"rgb", "color", "colour"} & set(self.components[:-1])
        return any(map(_AUXILIARY_WORD.fullmatch, stream_words)) or bool(is_depth_image and not has_colour_namespace)


class CameraTopics(NamedTuple):
    name: str
    """Empty if the bag has one camera."""
    colour: ImageTopic
    depth: ImageTopic


def read_image_topics(bag: Bag) -> tuple[list[ImageTopic], list[str]]:
    """The image topics, classified by their first readable message, and the errors of the others."""
    image_topics = []
    errors = []
    for topic in bag.find_topics("Image", "CompressedImage"):
        for index in (0, len(topic) // 2):
            try:
                image_topics.append(_read_image_topic(topic, index))
                break
            except UnreadableFileError as error:
                message = str(error).removesuffix(" Replace or remove it.")
        else:
            errors.append(message)
    return image_topics, errors


def _read_image_topic(topic: Topic, index: int) -> ImageTopic:
    message = topic.read_message(index)
    with translate_read_errors(topic.describe_message(index)):
        pixels = decode_image_message(message)
    is_depth = pixels.ndim == 2
    encoding = get_encoding(message)
    values = subsample_measured(pixels) if is_depth else np.zeros(0)
    return ImageTopic(
        topic,
        frame_id=message.header.frame_id.strip("/"),
        encoding="32fc1" if pixels.dtype.kind == "f" else encoding,
        size=(pixels.shape[0], pixels.shape[1]),
        is_depth=is_depth,
        is_grey=encoding in ("mono8", "8uc1"),
        median=float(np.median(values)) if values.size else 0.0,
    )


def _score_match(colour: ImageTopic, depth: ImageTopic) -> tuple[bool, int, bool, bool]:
    """Higher if the topics are more likely to be of one camera."""
    has_same_frame = bool(colour.frame_id) and colour.frame_id == depth.frame_id
    difference = len(colour.camera_words ^ depth.camera_words)
    return has_same_frame and not colour.is_grey, -difference, not colour.is_grey, has_same_frame


def _score_variant(colour: ImageTopic, depth: ImageTopic) -> tuple[object, ...]:
    """Among one camera's topics, prefer registered depth, equal rectification, lossless images and more messages."""
    has_equal_rectification = ("rect" in colour.words) == ("rect" in depth.words)
    is_lossless = colour.topic.message_type == "Image"
    message_count = min(len(colour.topic), len(depth.topic))
    return depth.is_registered, round(np.log2(message_count)), has_equal_rectification, is_lossless, -len(depth.name)


def pair_topics(bag: Bag, topics: list[ImageTopic], cameras: Sequence[str]) -> list[CameraTopics]:
    """One colour and one depth topic per camera. If `cameras` selects only one modality, the other is matched to it."""
    selected_names = select_cameras([topic.name for topic in topics], cameras, bag.path) if cameras else []
    colours = _list_candidates([topic for topic in topics if not topic.is_depth], selected_names, cameras)
    depths = _list_candidates([topic for topic in topics if topic.is_depth], selected_names, cameras)
    if not colours or not depths:
        return []
    candidates: dict[str, list[tuple[ImageTopic, ImageTopic]]] = {}
    for depth in depths:
        best_score = max(_score_match(colour, depth) for colour in colours)
        matches = [colour for colour in colours if _score_match(colour, depth) == best_score]
        _check_unambiguous(bag, depth, matches)
        for colour in matches:
            candidates.setdefault(colour.camera, []).append((colour, depth))
    has_several_cameras = len({topic.camera for topic in topics if topic.is_depth and not topic.is_auxiliary}) > 1
    pairs = []
    for camera, variants in sorted(candidates.items()):
        best_score = max(_score_match(*pair) for pair in variants)
        variants = [pair for pair in variants if _score_match(*pair) == best_score]
        colour, depth = max(variants, key=lambda pair: _score_variant(*pair))
        _check_unambiguous(bag, colour, [pair[1] for pair in variants])
        pairs.append(CameraTopics(camera if has_several_cameras or len(candidates) > 1 else "", colour, depth))
    return pairs


def _list_candidates(topics: list[ImageTopic], selected_names: list[str], cameras: Sequence[str]) -> list[ImageTopic]:
    """A full topic name takes precedence over the topics that extend it, such as its compressed variant."""
    full_names = {camera.strip("/") for camera in cameras} & {topic.name.strip("/") for topic in topics}
    selected = [topic for topic in topics if topic.name in selected_names]
    primary = [
        topic
        for topic in selected
        if topic.name.strip("/") in full_names
        or not (topic.is_auxiliary or topic.name.strip("/").rpartition("/")[0] in full_names)
    ]
    return primary or [topic for topic in topics if not topic.is_auxiliary and not selected] or selected


def _check_unambiguous(bag: Bag, topic: ImageTopic, matches: list[ImageTopic]) -> None:
    if len({match.camera for match in matches}) > 1:
        names = ", ".join(dict.fromkeys(match.name for match in matches[:6]))
        raise InputError(
            f"In {bag.path}, {topic.name} could belong to any of {names}. "
            f"Name one colour and one depth topic with {CAMERAS_OPTION}."
        )
