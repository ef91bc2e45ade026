"""A bag's cameras as recordings."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.decoders.ros_images import decode_image_message
from rgbd_ssl.data.readers.bags.bag import Bag, Topic, get_stamp, translate_read_errors
from rgbd_ssl.data.readers.bags.camera_calibration import REALSENSE_TOPIC, read_calibration, read_depth_unit
from rgbd_ssl.data.readers.bags.synchronisation import find_nearest_message, get_log_times, read_header_times
from rgbd_ssl.data.readers.bags.topic_selection import CameraTopics, ImageTopic, pair_topics, read_image_topics
from rgbd_ssl.data.readers.directory_index import join_path
from rgbd_ssl.data.readers.recording import CAMERAS_OPTION, Capture, MissingStreamError, Recording
from rgbd_ssl.data.readers.timestamps import match_streams
from rgbd_ssl.errors import UnreadableFileError

MAX_LISTED_TOPICS = 8


class BagRecording(Recording):
    """A frame is named by the index of its colour message in its topic."""

    def __init__(self, name: str, bag: Bag, topics: CameraTopics) -> None:
        calibration, self.notes = read_calibration(bag, topics.colour, topics.depth)
        super().__init__(name, bag.paths, read_depth_unit(bag, topics.depth), calibration)
        self.colour = topics.colour.topic
        self.depth = topics.depth.topic
        colour_times, depth_times, self.has_estimated_times = read_header_times(bag, self.colour, self.depth)
        self.matches = match_streams(colour_times, depth_times)
        # A RealSense camera without frame metadata stamps its streams with different clocks.
        has_two_clocks = REALSENSE_TOPIC.fullmatch(self.depth.name) and not len(self)
        if has_two_clocks or _is_unset(colour_times) or _is_unset(depth_times):
            self.notes.append(f"{bag.path} has no comparable header stamps, so its images are paired by log time.")
            colour_times = get_log_times(self.colour)
            self.matches = match_streams(colour_times, get_log_times(self.depth))
            self.has_estimated_times = False
        self.times_s = colour_times[self.matches.colour]
        drop_notes = self.matches.describe_drops(bag.path, self.colour.name, self.depth.name)
        self.notes = self.notes + drop_notes if len(self) else drop_notes

    def __len__(self) -> int:
        return len(self.matches.colour)

    def get_frame_name(self, index: int) -> str:
        return f"{self.matches.colour[index]:06d}"

    def get_frame_key(self, index: int) -> object:
        return self.colour.name, self.depth.name, int(self.matches.depth[index])

    def read_colour(self, index: int) -> Tensor:
        return self._read_colour(index)[0]

    def _read_colour(self, index: int) -> tuple[Tensor, float]:
        pixels, time_s = _read_image(self.colour, int(self.matches.colour[index]), dimension_count=3)
        return torch.from_numpy(pixels).permute(2, 0, 1), time_s

    def read_stored_depth(self, index: int) -> np.ndarray:
        return _read_image(self.depth, int(self.matches.depth[index]), dimension_count=2)[0]

    def read_images(self, index: int) -> tuple[Tensor, np.ndarray]:
        rgb, colour_time_s = self._read_colour(index)
        depth_index = int(self.matches.depth[index])
        stored, depth_time_s = _read_image(self.depth, depth_index, dimension_count=2)
        if not self.has_estimated_times or abs(depth_time_s - colour_time_s) <= self.matches.tolerance_s / 4:
            return rgb, stored
        nearest_index, gap_s = find_nearest_message(self.depth, depth_index, colour_time_s)
        if not gap_s <= self.matches.tolerance_s:
            name = self.colour.describe_message(int(self.matches.colour[index]))
            raise UnreadableFileError(f"The depth nearest to {name} is {gap_s * 1000:.0f} ms from it.")
        return rgb, stored if nearest_index == depth_index else _read_image(self.depth, nearest_index, 2)[0]


def _is_unset(times_s: np.ndarray) -> bool:
    return len(times_s) > 1 and bool((times_s == times_s[0]).all())


def _read_image(topic: Topic, index: int, dimension_count: int) -> tuple[np.ndarray, float]:
    """The pixels, and the header stamp in seconds."""
    message: Any = topic.read_message(index)
    with translate_read_errors(topic.describe_message(index)):
        pixels = decode_image_message(message)
        if pixels.ndim != dimension_count:
            raise ValueError("the topic mixes colour and depth")
    return pixels, get_stamp(message) / 1e9


def _format_names(names: Sequence[str]) -> str:
    remainder = f" and {len(names) - MAX_LISTED_TOPICS} more" if len(names) > MAX_LISTED_TOPICS else ""
    return ", ".join(names[:MAX_LISTED_TOPICS]) + remainder or "none"


def _describe_missing_stream(bag: Bag, topics: list[ImageTopic]) -> str:
    if not topics:
        names = _format_names(sorted([*bag.topics, *bag.other_topics]))
        return f"{bag.path} has no readable Image or CompressedImage topic. Its topics: {names}."
    names = _format_names([f"{topic.name} ({topic.encoding})" for topic in topics])
    has_depth = any(topic.is_depth and not topic.is_auxiliary for topic in topics)
    problem = "depth but no colour topic" if has_depth else "no depth topic (16UC1, 32FC1 or compressedDepth)"
    remedy = "Record both in one bag"
    if any(topic.is_auxiliary and topic.is_depth != has_depth for topic in topics):
        remedy += f", or name the topics to use with {CAMERAS_OPTION}"
    return f"{bag.path} has {problem}. Its image topics: {names}. {remedy}."


def open_bag(paths: Sequence[Path], name: str, cameras: Sequence[str]) -> Capture:
    """`paths` are the consecutive files of one bag."""
    bag = Bag(paths)
    topics, errors = read_image_topics(bag)
    pairs = pair_topics(bag, topics, cameras)
    if not pairs:
        truncation = [f"{path} is truncated." for path in bag.truncated_paths]
        raise MissingStreamError(" ".join([*truncation, _describe_missing_stream(bag, topics), *errors[:2]]))
    recordings = [BagRecording(join_path(name, pair.name).removesuffix("/"), bag, pair) for pair in pairs]
    notes = [note for recording in recordings for note in recording.notes] + errors
    frame_count = sum(map(len, recordings))
    notes += [f"{path} is truncated. Reading the bag's {frame_count} whole frames." for path in bag.truncated_paths]
    used_names = [topic.name for pair in pairs for topic in (pair.colour, pair.depth)]
    if not cameras and (unused_names := [topic.name for topic in topics if topic.name not in used_names]):
        notes.append(
            f"{bag.path}: using {_format_names(used_names)}, and not {_format_names(unused_names)}. "
            f"To select other topics, set {CAMERAS_OPTION}."
        )
    if not frame_count:
        raise MissingStreamError(" ".join([f"{bag.path} has no simultaneous colour and depth images.", *notes[:4]]))
    is_realsense = REALSENSE_TOPIC.fullmatch(pairs[0].depth.name)
    return Capture("RealSense bag" if is_realsense else "ROS bag", recordings, notes)
