"""Record3D captures: an .r3d archive or its unzipped directory, with LZFSE-compressed float32 depth in metres."""

import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from rgbd_ssl.data.decoders.archives import open_archive
from rgbd_ssl.data.decoders.arrays import MAX_PIXELS, InMemoryFile
from rgbd_ssl.data.decoders.colour import decode_colour
from rgbd_ssl.data.readers.captures.scan import CaptureScan
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, get_stem, join_path
from rgbd_ssl.data.readers.recording import Recording
from rgbd_ssl.errors import InputError, UnreadableFileError, get_first_line, import_extra
from rgbd_ssl.geometry.calibration import Calibration, Camera

LAYOUT = "Record3D"
ARCHIVE_SUFFIX = ".r3d"
METADATA_FILE = "metadata"
MAX_MEMBER_BYTES = 256_000_000
MIN_DEPTH_BUFFER_PIXELS = 1 << 20
_FRAME_FILE = re.compile(r"rgbd/(0|[1-9][0-9]{0,8})\.(jpg|depth)")


class Record3DMetadata:
    """The JSON text `content` of the file `source`. Both cameras share the colour camera's view."""

    def __init__(self, content: bytes | str, source: object) -> None:
        try:
            fields = json.loads(content)
            self.size = (int(fields["h"]), int(fields["w"]))
            self.depth_size = (int(fields["dh"]), int(fields["dw"])) if "dh" in fields else None
            for size in filter(None, (self.size, self.depth_size)):
                if min(size) < 1 or math.prod(size) > MAX_PIXELS:
                    raise ValueError(f"the size {size[1]}×{size[0]} is not within 1 to {MAX_PIXELS} pixels")
            self.camera = Camera(np.reshape(fields["K"], (3, 3)).T, self.size)  # K is column-major.
            self.coefficients = np.array(fields.get("perFrameIntrinsicCoeffs") or [], np.float64).reshape(-1, 4)
            self.times_s = np.array(fields.get("frameTimestamps") or [], np.float64).ravel()
            self.fps = float(fields.get("fps") or 0)
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
            cause = f"{error} is missing" if isinstance(error, KeyError) else get_first_line(error)
            raise InputError(f"{source} is not Record3D's metadata: {cause}. Export the capture again.") from error

    def get_camera(self, frame_index: int) -> Camera:
        if frame_index >= len(self.coefficients):
            return self.camera
        fx, fy, cx, cy = self.coefficients[frame_index]
        return Camera(np.array([[fx, 0, cx], [0, fy, cy], [0, 0, 1]]), self.size)

    def get_times_s(self, frame_indices: np.ndarray) -> np.ndarray | None:
        if frame_indices.max(initial=0) < len(self.times_s):
            return self.times_s[frame_indices]
        return frame_indices / self.fps if self.fps > 0 else None


class Record3DRecording(Recording):
    """`path` is the archive or the directory, and `members` are the paths in it. `prefix` leads to the metadata."""

    def __init__(self, name: str, path: Path, members: Iterable[str], prefix: str = "") -> None:
        super().__init__(name, [path], "m")
        self.path = path
        self.prefix = prefix
        self.is_archive = not path.is_dir()
        self.metadata = Record3DMetadata(self._read_member(METADATA_FILE), f"The metadata of {path}")
        indices: dict[str, set[int]] = {"jpg": set(), "depth": set()}
        for match in filter(None, (_FRAME_FILE.fullmatch(member.removeprefix(prefix)) for member in members)):
            indices[match[2]].add(int(match[1]))
        self.frame_indices = np.array(sorted(indices["jpg"] & indices["depth"]), np.int64)
        self.dropped_counts = (len(indices["jpg"]) - len(self), len(indices["depth"]) - len(self))
        self.times_s = self.metadata.get_times_s(self.frame_indices)

    def __len__(self) -> int:
        return len(self.frame_indices)

    def get_frame_name(self, index: int) -> str:
        return str(self.frame_indices[index])

    def get_calibration(self, index: int) -> Calibration:
        return Calibration(self.metadata.get_camera(int(self.frame_indices[index])))

    def get_frame_paths(self, index: int) -> Sequence[Path]:
        members = (self._get_member(index, suffix) for suffix in ("jpg", "depth"))
        return self.paths if self.is_archive else [self.path / member for member in members]

    def _get_member(self, index: int, suffix: str) -> str:
        return f"rgbd/{self.frame_indices[index]}.{suffix}"

    def _read_member(self, member: str) -> bytes:
        try:
            if not self.is_archive:
                return (self.path / member).read_bytes()
            archive = open_archive(self.path)
            if archive.getinfo(self.prefix + member).file_size > MAX_MEMBER_BYTES:
                raise OSError(f"it is over {MAX_MEMBER_BYTES // 10**6} MB")
            return archive.read(self.prefix + member)
        except (OSError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
            raise UnreadableFileError(
                f"Cannot read {member} in {self.path}: {get_first_line(error)}. Export the capture again."
            ) from error

    def read_colour(self, index: int) -> Tensor:
        member = self._get_member(index, "jpg")
        return decode_colour(InMemoryFile(f"{self.path}/{member}", self._read_member(member)))

    def read_stored_depth(self, index: int) -> np.ndarray:
        codecs: Any = import_extra("imagecodecs", "r3d")
        member = self._get_member(index, "depth")
        compressed = self._read_member(member)
        height, width = self.metadata.size
        max_pixel_count = max(math.prod(self.metadata.depth_size or (height, width)), MIN_DEPTH_BUFFER_PIXELS)
        try:
            values = np.frombuffer(codecs.lzfse_decode(compressed, out=4 * (max_pixel_count + 1)), "<f4")
            # Early versions do not state the depth's size, which has the colour's aspect ratio.
            return values.reshape(self.metadata.depth_size or (round(math.sqrt(values.size * height / width)), -1))
        except (RuntimeError, ValueError) as error:
            raise UnreadableFileError(
                f"Cannot read {member} in {self.path}: {get_first_line(error)}. Export the capture again."
            ) from error


def find_captures(tree: DirectoryIndex) -> list[str]:
    """The archives and the unzipped directories."""
    directories = [name for name in tree.find_directories_with(METADATA_FILE) if join_path(name, "rgbd") in tree.media]
    paths = (join_path(directory, name) for directory, names in tree.others.items() for name in sorted(names))
    archives = [path for path in paths if path.lower().endswith(ARCHIVE_SUFFIX) and get_stem(path) not in directories]
    return [*directories, *archives]


def add_recordings(scan: CaptureScan, capture: str) -> None:
    path = scan.root / capture
    if path.is_dir():
        recording = Record3DRecording(capture, path, (f"rgbd/{file.name}" for file in (path / "rgbd").iterdir()))
        scan.used_paths.append(path / METADATA_FILE)
        scan.used_paths += [file for index in range(len(recording)) for file in recording.get_frame_paths(index)]
    else:
        try:
            members = open_archive(path).namelist()
        except (OSError, zipfile.BadZipFile) as error:
            raise UnreadableFileError(
                f"{path} is truncated, or not a Record3D capture: {get_first_line(error)}. Copy or export it again."
            ) from error
        prefixes = (member.removesuffix(METADATA_FILE) for member in members if member.endswith(METADATA_FILE))
        recording = Record3DRecording(get_stem(capture), path, members, min(prefixes, key=len, default=""))
    if scan.is_selected(recording.name):
        scan.report_dropped(path, *recording.dropped_counts)
        scan.recordings.append(recording)
