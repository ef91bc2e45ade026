"""The reader of bags and Azure Kinect recordings: one file, or a directory of them."""

import copy
import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

from rgbd_ssl.data.decoders.units import DepthUnit
from rgbd_ssl.data.frame import FrameDataset
from rgbd_ssl.data.readers.azure_kinect import open_kinect_recording
from rgbd_ssl.data.readers.bags.recordings import open_bag
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, join_path
from rgbd_ssl.data.readers.paths import resolve_path
from rgbd_ssl.data.readers.recording import (
    CameraNotFoundError,
    Capture,
    MissingStreamError,
    RecordingDataset,
    matches_camera,
)
from rgbd_ssl.errors import InputError, UnreadableFileError
from rgbd_ssl.files import PathLike

_FILE_NAME = re.compile(r"(?P<stem>.+)\.(?:bag|bag\.active|mkv|(?P<ros2>mcap|db3)(?:\.zstd)?)", re.IGNORECASE)
_SPLIT_STEM = re.compile(r"(?P<bag>.+)_(?P<index>[0-9]{1,9})")
METADATA_FILE = "metadata.yaml"

type CaptureFiles = tuple[tuple[str, tuple[Path, ...]], ...]
"""The name and the files of each capture."""


def can_read(path: PathLike) -> bool:
    """Only for a file: the registry calls `find_captures` on a directory that has no image pairs."""
    local_path = Path(path).expanduser()
    return bool(_FILE_NAME.fullmatch(local_path.name)) and local_path.is_file()


def find_captures(path: PathLike) -> CaptureFiles:
    root = resolve_path(path)
    if not root.is_dir():
        match = _FILE_NAME.fullmatch(Path(path).name)
        return ((match["stem"], (root,)),) if match else ()
    captures: dict[str, list[tuple[int, Path]]] = {}
    for directory, file_names in DirectoryIndex(root).others.items():
        matches = [match for name in sorted(file_names) if (match := _FILE_NAME.fullmatch(name))]
        for match in matches:
            if match[0].removesuffix(".zstd") in file_names - {match[0]}:
                continue
            name, part_index = _parse_file_name(match, (root / directory).name, METADATA_FILE in file_names)
            if sum(other["stem"] == match["stem"] and not other[0].endswith(".zstd") for other in matches) > 1:
                name = match[0]
            is_named_by_directory = directory and match["ros2"] and name == Path(directory).name
            name = directory if is_named_by_directory else join_path(directory, name)
            captures.setdefault(name, []).append((part_index, root / directory / match[0]))
    return tuple((name, tuple(path for _, path in sorted(parts))) for name, parts in sorted(captures.items()))


def _parse_file_name(match: re.Match[str], directory_name: str, has_metadata: bool) -> tuple[str, int]:
    """The capture's name and the file's index in it: rosbag2 writes NAME/NAME_0.mcap, NAME/NAME_1.mcap and so on."""
    part = _SPLIT_STEM.fullmatch(match["stem"])
    if match["ros2"] and part and match["stem"] != directory_name and (has_metadata or part["bag"] == directory_name):
        return part["bag"], int(part["index"])
    return match["stem"], 0


def open_dataset(path: PathLike, split: str | None, unit: DepthUnit | None, cameras: Sequence[str]) -> FrameDataset:
    files = find_captures(path)
    paths = [path for _, paths in files for path in paths]
    versions = tuple((status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in map(Path.stat, paths))
    capture = _open_captures(files, tuple(cameras), versions)
    metadata_paths = [path.with_name(METADATA_FILE) for path in paths]
    root = resolve_path(path)
    recordings = list(map(copy.copy, capture.recordings))  # A caller may override their calibration.
    return RecordingDataset(root, capture.layout, recordings, split, unit, capture.notes, metadata_paths)


def _combine_errors(errors: list[InputError]) -> InputError:
    if all(isinstance(error, CameraNotFoundError) for error in errors):
        return errors[0]
    return InputError("\n".join([f"None of the {len(errors)} recordings has RGB-D frames:", *map(str, errors[:3])]))


@lru_cache(maxsize=1)
def _open_captures(files: CaptureFiles, cameras: tuple[str, ...], versions: object) -> Capture:
    """Cached, because a run opens its dataset once per candidate split. `versions` only invalidates the cache."""
    captures = []
    errors: list[InputError] = []
    unmatched_cameras = set(cameras)
    for name, paths in files:
        open_capture = open_kinect_recording if paths[0].suffix.lower() == ".mkv" else open_bag
        # A selector names a file, or else cameras within the files that have them.
        file_selectors = [camera for camera in cameras if len(files) > 1 and matches_camera(name, camera)]
        selectors = [] if file_selectors else list(cameras)
        while True:
            try:
                captures.append(open_capture(paths, name, selectors))
                unmatched_cameras -= {*file_selectors, *selectors}
            except CameraNotFoundError as error:
                if len(files) > 1 and len(selectors) > 1:
                    selectors.remove(error.camera)
                    continue
                errors.append(error)
            except (MissingStreamError, UnreadableFileError) as error:
                errors.append(error)
            break
    if not captures:
        raise errors[0] if len(errors) == 1 else _combine_errors(errors)
    if unmatched_cameras:
        names = [recording.name for capture in captures for recording in capture.recordings]
        raise CameraNotFoundError(files[0][1][0].parent, min(unmatched_cameras), names)
    notes = [f"Skipped a file. {error}" for error in errors if not isinstance(error, CameraNotFoundError)]
    return Capture(
        ", ".join(sorted({capture.layout for capture in captures})),
        [recording for capture in captures for recording in capture.recordings],
        notes + [note for capture in captures for note in capture.notes],
    )
