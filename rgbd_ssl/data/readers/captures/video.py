"""A colour video beside a directory of depth files."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rgbd_ssl.data.decoders.depth import read_stored_depth
from rgbd_ssl.data.decoders.video import VIDEO_SUFFIXES, VideoStream
from rgbd_ssl.data.readers.captures.scan import CaptureScan
from rgbd_ssl.data.readers.columns import get_camera_key, get_camera_name
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, get_stem, join_path
from rgbd_ssl.data.readers.names import parse_directory, parse_name
from rgbd_ssl.data.readers.recording import Recording
from rgbd_ssl.errors import InputError, require

LAYOUT = "video and depth files"
MAX_MISSING_FRAMES = 3
MAX_MISSING_FRACTION = 0.1
"""Beyond both limits, the video and the depth files probably have different frame rates."""


class VideoCapture(NamedTuple):
    """Paths are relative to the dataset's root."""

    video: str
    depth_directory: str
    depth_names: list[str]


class VideoRecording(Recording):
    """`depth_paths` has the depth file of each frame index. Frame `first_index` is the video's first."""

    def __init__(self, name: str, video: VideoStream, depth_paths: dict[int, Path], first_index: int = 0) -> None:
        indices = [index for index in sorted(depth_paths) if 0 <= index - first_index < len(video)]
        super().__init__(name, [video.path, *(depth_paths[index] for index in indices)])
        self.video = video
        self.frame_indices = np.array(indices, np.int64)
        self.video_indices = self.frame_indices - first_index
        self.times_s = video.times_s[self.video_indices]
        self.dropped_counts = (len(video) - len(indices), len(depth_paths) - len(indices))

    def __len__(self) -> int:
        return len(self.frame_indices)

    def get_frame_name(self, index: int) -> str:
        return f"{self.frame_indices[index]:06d}"

    def get_frame_paths(self, index: int) -> Sequence[Path]:
        return self.paths[0], self.paths[1 + index]

    def get_frame_key(self, index: int) -> object:
        return int(self.video_indices[index]), self.paths[1 + index].name

    def read_colour(self, index: int) -> Tensor:
        return self.video.read_rgb(int(self.video_indices[index]))

    def read_stored_depth(self, index: int) -> np.ndarray:
        return read_stored_depth(self.paths[1 + index])


def find_captures(tree: DirectoryIndex, excluded_directories: Collection[str] = ()) -> list[VideoCapture]:
    """Pair by the words of the paths that state no role, or else the only video and depth directory of a directory."""
    paths = (join_path(directory, name) for directory, names in tree.others.items() for name in sorted(names))
    videos = [path for path in paths if path.lower().endswith(VIDEO_SUFFIXES) and _is_colour_video(path)]
    videos = [path for path in videos if posixpath.dirname(path) not in excluded_directories]
    directories = [name for name in tree.media if tree.media[name] and parse_directory(name).role == "depth"]
    directories_by_key = defaultdict(list)
    for directory in directories:
        directories_by_key[get_camera_key(directory)].append(directory)
    captures = []
    for video in videos:
        parent = posixpath.dirname(video)
        candidates = directories_by_key[get_camera_key(get_stem(video))]
        if not candidates and sum(posixpath.dirname(other) == parent for other in videos) == 1:
            candidates = [name for name in directories if posixpath.dirname(name) == parent]
            candidates = [name for name in candidates if not parse_directory(name).remainder]
        candidates = [name for name in candidates if parse_directory(name).aligned] or candidates
        require(
            len(candidates) <= 1,
            f"In {tree.root}, each of {candidates} could be the depth of {video}. Move all but one out of the dataset.",
        )
        captures += [VideoCapture(video, directory, tree.media[directory]) for directory in candidates]
    videos_by_directory: dict[str, str] = {}
    for video, directory, _ in captures:
        require(
            videos_by_directory.setdefault(directory, video) == video,
            f"In {tree.root}, both {videos_by_directory[directory]} and {video} could be the colour of {directory}/. "
            "Move one of them out of the dataset.",
        )
    return captures


def _is_colour_video(path: str) -> bool:
    return parse_name(get_stem(posixpath.basename(path))).role in (None, "colour")


def list_depth_files(directory: Path, names: list[str]) -> dict[tuple[float, ...], Path]:
    """The files by the numbers in their names, in ascending order. Visualisations and the like are left out."""
    paths: dict[tuple[float, ...], Path] = {}
    for name in names:
        sort_key = tuple(map(float, re.findall(r"[0-9]+(?:\.[0-9]+)?", get_stem(name))))
        if sort_key and parse_name(get_stem(name)).role not in ("other", "labels"):
            require(
                paths.setdefault(sort_key, directory / name).name == name,
                f"In {directory}, both {paths[sort_key].name} and {name} could be one frame's depth. Remove one.",
            )
    return dict(sorted(paths.items()))


def _index_depth_files(directory: Path, names: list[str], video: VideoStream) -> dict[int, Path]:
    """The depth file of each of the video's frame indices."""
    paths = list_depth_files(directory, names)
    counters = [key[-1] for key in paths]
    is_counter = bool(counters) and len({key[:-1] for key in paths}) == 1 and all(map(float.is_integer, counters))
    if len(paths) == len(video) and not video.is_truncated and not (is_counter and _has_gaps(counters)):
        return dict(enumerate(paths.values()))
    if is_counter and (counters[0] == 0 or (counters[0] == 1 and (counters[-1] == len(video) or video.is_truncated))):
        step = min(np.diff(counters), default=1)
        tolerance = max(MAX_MISSING_FRAMES, MAX_MISSING_FRACTION * len(video)) + step - 1
        if video.is_truncated or abs(counters[-1] - counters[0] + 1 - len(video)) <= tolerance:
            return {int(counter - counters[0]): path for counter, path in zip(counters, paths.values(), strict=True)}
    raise InputError(
        f"{video.path} has {len(video)} frames and {directory} has {len(paths)} numbered files, whose names do not "
        "show which frames they belong to. Name each by its frame's index from 0, and trim the video to them."
    )


def _has_gaps(counters: list[float]) -> bool:
    """Whether a frame counter, unlike a series of timestamps, skips a value."""
    steps = np.diff(counters)
    return bool(len(steps) and steps.min() == 1 and steps.max() > 1)


def add_recordings(scan: CaptureScan, capture: VideoCapture) -> None:
    name = join_path(posixpath.dirname(capture.video), get_camera_name(get_stem(posixpath.basename(capture.video))))
    name = name.rstrip("/")
    if not scan.is_selected(name):
        return
    video = VideoStream(scan.root / capture.video)
    depth_paths = _index_depth_files(scan.root / capture.depth_directory, capture.depth_names, video)
    recording = VideoRecording(name, video, depth_paths)
    scan.apply_stated_unit(recording, capture.depth_directory)
    scan.apply_calibration_files(recording, capture.video, join_path(capture.depth_directory, capture.depth_names[0]))
    scan.notes += video.describe_truncation()
    scan.report_dropped(video.path, *recording.dropped_counts)
    scan.recordings.append(recording)
