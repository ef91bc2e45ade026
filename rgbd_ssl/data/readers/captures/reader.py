"""The reader of captures: one file, one directory, or a directory of many."""

from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from rgbd_ssl.data.decoders.containers import CONTAINER_SUFFIXES, index_container
from rgbd_ssl.data.decoders.labels import read_classes
from rgbd_ssl.data.decoders.units import DepthUnit
from rgbd_ssl.data.decoders.video import VIDEO_SUFFIXES, open_container
from rgbd_ssl.data.frame import FrameDataset
from rgbd_ssl.data.readers.captures import containers, lerobot, record3d, stray, video
from rgbd_ssl.data.readers.captures.scan import CaptureScan
from rgbd_ssl.data.readers.directory_index import DirectoryIndex
from rgbd_ssl.data.readers.names import parse_heading
from rgbd_ssl.data.readers.paths import is_file_with_suffix, resolve_path
from rgbd_ssl.data.readers.recording import RecordingDataset, select_cameras
from rgbd_ssl.data.readers.split_selection import SplitNotFoundError
from rgbd_ssl.data.split_names import match_split_names
from rgbd_ssl.errors import UnreadableFileError, require
from rgbd_ssl.files import PathLike, is_hub_id

FILE_SUFFIXES = (record3d.ARCHIVE_SUFFIX, *CONTAINER_SUFFIXES, *VIDEO_SUFFIXES)

type Capture = tuple[ModuleType, Any]
"""A format's module, and an item of its `find_captures`, which its `add_recordings` takes."""


class CaptureDataset(RecordingDataset):
    def _select_split(self, split: str) -> np.ndarray:
        """List files and directory names take precedence over the splits that the format states."""
        try:
            return super()._select_split(split)
        except SplitNotFoundError:
            names = sorted({recording.split for recording in self.recordings} - {""})
            if not names:
                raise
        selected = set()
        for requested in split.split("+"):
            matches = match_split_names(requested, names)
            if not matches:
                raise SplitNotFoundError(self.root, requested, names)
            selected.update(matches)
        is_selected = [recording.split in selected for recording in self.recordings]
        return np.flatnonzero(np.repeat(is_selected, list(map(len, self.recordings))))


def can_read(path: PathLike) -> bool:
    """Other directories are recognised from their listing, by `find_captures`."""
    if is_hub_id(path):
        return lerobot.find_hub_dataset(str(path)) is not None
    local_path = _resolve_parent(path)
    if is_file_with_suffix(local_path, ".mkv"):  # Any other Matroska file is left to the Azure Kinect reader.
        return _has_depth_directory(local_path.parent) and _count_video_streams(local_path) == 1
    return is_file_with_suffix(local_path, *FILE_SUFFIXES) or lerobot.is_dataset(resolve_path(path))


def _has_depth_directory(directory: Path) -> bool:
    return any(parse_heading(path.name).role == "depth" and path.is_dir() for path in directory.iterdir())


def _count_video_streams(path: Path) -> int:
    with open_container(path) as container:
        return len(container.streams.video)


def open_dataset(path: PathLike, split: str | None, unit: DepthUnit | None, cameras: Sequence[str]) -> FrameDataset:
    if is_hub_id(path):
        root = lerobot.download_dataset(str(path), cameras)
        frames = open_captures(root, [(lerobot, "")], split, unit, cameras)
        frames.info.source = f"{path}, split {split}" if split else str(path)
        return frames
    local_path = resolve_path(path) if resolve_path(path).is_dir() else _resolve_parent(path)
    captures = [(lerobot, "")] if local_path.is_dir() else _find_file_capture(local_path)
    return open_captures(local_path, captures, split, unit, cameras)


def _resolve_parent(path: PathLike) -> Path:
    """Keep the name of a symlink: the Hub cache and DVC link to files without a suffix."""
    return resolve_path(Path(path).expanduser().parent) / Path(path).expanduser().name


def _find_file_capture(path: Path) -> list[Capture]:
    suffix = path.suffix.lower()
    if suffix == record3d.ARCHIVE_SUFFIX:
        return [(record3d, path.name)]
    if suffix in CONTAINER_SUFFIXES:
        names = list(index_container(path).headers)
        require(
            containers.has_frames(path),
            f"{path} needs image arrays named rgb (or color, image) and depth. It has {names[:12]}.",
        )
        return [(containers, [path.name])]
    captures = _find_videos(DirectoryIndex(path.parent)) if _has_depth_directory(path.parent) else []
    captures = [(module, capture) for module, capture in captures if capture.video == path.name]
    require(captures, f"{path} has no depth beside it. Put one depth file per frame in {path.parent / 'depth'}.")
    return captures


def _find_videos(tree: DirectoryIndex) -> list[Capture]:
    scans = stray.find_captures(tree)
    videos = video.find_captures(tree, {capture.video.rpartition("/")[0] for capture in scans})
    return [*((stray, capture) for capture in scans), *((video, capture) for capture in videos)]


def has_marked_captures(tree: DirectoryIndex) -> bool:
    """Whether a capture's own files identify it, so that image files inside it are not paired instead."""
    return bool(stray.find_captures(tree) or lerobot.find_captures(tree))


def find_captures(tree: DirectoryIndex) -> list[Capture]:
    captures = [
        (module, capture) for module in (lerobot, record3d, containers) for capture in module.find_captures(tree)
    ]
    return [*captures, *_find_videos(tree)]


def open_captures(
    path: Path, captures: list[Capture], split: str | None, unit: DepthUnit | None, cameras: Sequence[str]
) -> FrameDataset:
    """`path` is the file or directory that the caller named. One damaged capture among several is skipped."""
    scan = CaptureScan(path if path.is_dir() else path.parent, unit, cameras)
    for module, capture in captures:
        try:
            module.add_recordings(scan, capture)
        except UnreadableFileError as error:
            if len(captures) == 1:
                raise
            scan.notes.append(str(error))
    if scan.camera_names and not scan.recordings:
        select_cameras(scan.camera_names, cameras, path)
    layout = ", ".join(dict.fromkeys(module.LAYOUT for module, _ in captures))
    frames = CaptureDataset(path, layout, scan.recordings, split, unit, scan.notes, scan.used_paths)
    frames.info.unpaired = scan.unpaired
    frames.info.class_names, ignore_label, _ = read_classes(scan.root)
    frames.info.ignore_label = frames.info.ignore_label if ignore_label is None else ignore_label
    return frames
