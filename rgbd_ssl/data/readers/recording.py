"""The base classes of formats that store many frames per file.

A reader creates one `Recording` per capture and camera, and passes them to `RecordingDataset`.
"""

import os
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.console import logger
from rgbd_ssl.data.decoders.depth import align_to_colour, read_samples
from rgbd_ssl.data.decoders.sidecars import TEXT_SUFFIXES
from rgbd_ssl.data.decoders.units import DepthUnit, convert_to_metres, describe_unit, infer_unit
from rgbd_ssl.data.frame import DatasetInfo, Frame, FrameDataset, UnitSource
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, join_path
from rgbd_ssl.data.readers.pairing import Pair
from rgbd_ssl.data.readers.split_selection import SplitNotFoundError, select_split
from rgbd_ssl.data.readers.unused_files import count_unused_files
from rgbd_ssl.errors import InputError, UnreadableFileError, require, suggest_choice
from rgbd_ssl.geometry.registration import Calibration, Registration

CAMERAS_OPTION = "--cameras (--data.cameras in training; cameras= in Python)"


class MissingStreamError(InputError):
    """A capture lacks colour or depth."""


class CameraNotFoundError(InputError):
    def __init__(self, source: object, camera: str, available: Sequence[str]) -> None:
        self.camera = camera
        remedy = f"It has: {', '.join(available[:12])}." if available else "It names no cameras: omit the option."
        super().__init__(f"{source} has no camera or topic {camera!r}.{suggest_choice(camera, available)} {remedy}")


def matches_camera(name: str, selector: str) -> bool:
    """Whether `selector` is `name` or consecutive components of it, which slashes or dots separate."""
    name, selector = (f"/{text.replace('.', '/').strip('/')}/" for text in (name, selector))
    return selector in name


def select_cameras(available: Sequence[str], cameras: Sequence[str], source: object) -> list[str]:
    """The names in `available` that `cameras` selects; all of them if `cameras` is empty."""
    for camera in cameras:
        if not any(matches_camera(name, camera) for name in available):
            raise CameraNotFoundError(source, camera, list(filter(None, available)))
    return [name for name in available if not cameras or any(matches_camera(name, camera) for camera in cameras)]


class Recording(ABC):
    """The paired frames of one camera in one capture. Must be picklable, and readable from several threads."""

    def __init__(
        self,
        name: str,
        paths: Iterable[Path],
        unit: DepthUnit | None = None,
        calibration: Calibration | None = None,
        times_s: np.ndarray | None = None,
    ) -> None:
        self.name = name
        """Unique in the dataset. It is `Frame.recording` and the prefix of the frame ids."""
        self.paths = list(paths)
        """Every file that the recording uses."""
        self.unit = unit
        """The unit of `read_stored_depth` that the format states. If None, it is inferred and reported as assumed."""
        self.calibration = calibration or Calibration(None)
        self.image_paths: tuple[Path, Path] | None = None
        """A colour and a depth file, if calibration files are to be searched from other directories than `paths`'."""
        self.calibration_override: Calibration | None = None
        """From calibration files or the `intrinsics` option. It replaces `get_calibration`."""
        self.times_s = times_s
        """(N,) capture times, if known."""
        self.unit_group: Hashable = name
        """Without `unit`, recordings with an equal value are sampled together, and get the same inferred unit."""
        self.split = ""
        """The split that the format states, if any."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read_colour(self, index: int) -> Tensor:
        """(3, H, W) uint8 RGB. Raises `UnreadableFileError` for a damaged frame."""

    @abstractmethod
    def read_stored_depth(self, index: int) -> np.ndarray:
        """(h, w) depth in `unit`, before registration."""

    def read_images(self, index: int) -> tuple[Tensor, np.ndarray]:
        return self.read_colour(index), self.read_stored_depth(index)

    def has_labels(self) -> bool:
        return False

    def read_labels(self, index: int) -> Tensor | None:
        """(H, W) class indices in the colour camera. Called only if `has_labels`."""
        return None

    def get_frame_name(self, index: int) -> str:
        return f"{index:06d}"

    def get_calibration(self, index: int) -> Calibration:
        """Override this for per-frame calibration."""
        return self.calibration

    def get_frame_paths(self, index: int) -> Sequence[Path]:
        """The files whose modification invalidates the cached frame. Override this for one file per frame."""
        return self.paths

    def get_frame_key(self, index: int) -> object:
        """What selects the frame's data within its files, for the fingerprint."""
        return index


class Capture(NamedTuple):
    layout: str
    recordings: Sequence[Recording]
    notes: list[str]


class RecordingDataset(FrameDataset):
    """The frames of `recordings` that are in `split`. `root` is the file or directory that the caller named.

    `notes` are sentences on dropped frames and truncated files. `used_paths` are files besides the recordings' own.
    """

    def __init__(
        self,
        root: Path,
        layout: str,
        recordings: Sequence[Recording],
        split: str | None,
        unit: DepthUnit | None,
        notes: Sequence[str] = (),
        used_paths: Iterable[Path] = (),
    ) -> None:
        self.root = root
        self.recordings = [recording for recording in recordings if len(recording)]
        require(self.recordings, " ".join([f"{root} has no frame with both colour and depth.", *notes[:3]]))
        self._starts = np.cumsum([0, *map(len, self.recordings)])
        self._indices = np.arange(self._starts[-1])
        if split:
            self._indices = self._select_split(split)
        self.units, unit_source = self._resolve_units(unit)
        self.info = DatasetInfo(
            source=f"{root}, split {split}" if split else str(root),
            layout=layout,
            depth_unit=", ".join(sorted(set(map(describe_unit, self.units)))),
            depth_kind="relative" if "relative" in self.units else "metric",
            unit_source=unit_source,
            notes=list(notes),
        )
        if root.is_dir():
            paths = [*used_paths, *(path for recording in recordings for path in recording.paths)]
            relative_paths = {Path(os.path.relpath(path, root)).as_posix() for path in paths}
            self.used_text_paths = {path for path in relative_paths if path.lower().endswith(TEXT_SUFFIXES)}
            with suppress(InputError):
                self.info.unused_files = count_unused_files(DirectoryIndex(root), relative_paths | {f"{split}.txt"})
        for note in notes:
            logger.warning(note)

    def _select_split(self, split: str) -> np.ndarray:
        """Select by list files and directory names, as among image files."""
        if not self.root.is_dir() and not split.lower().endswith(".txt"):
            raise SplitNotFoundError(self.root, split, [])
        indices = {self.get_frame_id(index): index for index in range(len(self))}
        pairs = [Pair(name, name, name, "", self.get_recording(index)) for name, index in indices.items()]
        return np.array([indices[pair.id] for pair in select_split(pairs, self.root, split)])

    def _resolve_units(self, unit: DepthUnit | None) -> tuple[list[DepthUnit], UnitSource]:
        if unit:
            return [unit] * len(self.recordings), "specified"
        groups: defaultdict[Hashable, list[Recording]] = defaultdict(list)
        for recording in self.recordings:
            if not recording.unit:
                groups[recording.unit_group].append(recording)
        inferred_units = {key: self._infer_unit(group) for key, group in groups.items()}
        units = [recording.unit or inferred_units[recording.unit_group] for recording in self.recordings]
        return units, "stated" if all(recording.unit for recording in self.recordings) else "assumed"

    def _infer_unit(self, recordings: list[Recording]) -> DepthUnit:
        starts = np.cumsum([0, *map(len, recordings)])

        def read_stored_depth(index: int) -> np.ndarray:
            recording_index = int(starts.searchsorted(index, side="right")) - 1
            return recordings[recording_index].read_stored_depth(index - int(starts[recording_index]))

        return infer_unit(list(read_samples(read_stored_depth, range(starts[-1])).values()), self.root)

    def __len__(self) -> int:
        return len(self._indices)

    def has_labels(self, index: int) -> bool | None:
        return self.recordings[self.locate_frame(index)[0]].has_labels()

    def locate_frame(self, index: int) -> tuple[int, int]:
        """The index of the frame's recording, and the frame's index within it."""
        index = int(self._indices[index])
        recording_index = int(self._starts.searchsorted(index, side="right")) - 1
        return recording_index, index - int(self._starts[recording_index])

    def get_frame_id(self, index: int) -> str:
        recording_index, frame_index = self.locate_frame(index)
        recording = self.recordings[recording_index]
        return join_path(recording.name, recording.get_frame_name(frame_index))

    def get_recording(self, index: int) -> str:
        return self.recordings[self.locate_frame(index)[0]].name

    def get_timestamp(self, index: int) -> float | None:
        recording_index, frame_index = self.locate_frame(index)
        times_s = self.recordings[recording_index].times_s
        return None if times_s is None else float(times_s[frame_index])

    def get_fingerprint(self, index: int) -> str:
        recording_index, frame_index = self.locate_frame(index)
        recording = self.recordings[recording_index]
        parts = [self.info.layout, self.get_frame_id(index), self.units[recording_index]]
        calibration = recording.calibration_override or recording.get_calibration(frame_index)
        parts.append(repr((recording.get_frame_key(frame_index), calibration)))
        for path in recording.get_frame_paths(frame_index):
            try:
                status = path.stat()
                parts += [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            except OSError:
                parts.append("missing")
        return repr(parts)

    def read_frame(self, index: int) -> Frame:
        recording_index, frame_index = self.locate_frame(index)
        recording = self.recordings[recording_index]
        frame_id = self.get_frame_id(index)
        name = f"frame {frame_id} of {self.root}"
        rgb, stored = recording.read_images(frame_index)
        depth = torch.from_numpy(convert_to_metres(stored, self.units[recording_index], name))[None]
        registration = Registration(recording.calibration_override or recording.get_calibration(frame_index))
        try:
            rgb, depth, _, intrinsics = registration.register_frame(rgb, depth)
        except InputError as error:
            raise UnreadableFileError(f"In {name}: {error}") from error
        frame = Frame(frame_id, rgb, depth, recording.name, intrinsics, depth_kind=self.info.depth_kind)
        frame.depth = align_to_colour(depth, frame.size, f"The depth of {name}")
        if recording.has_labels() and (labels := recording.read_labels(frame_index)) is not None:
            frame.labels = align_to_colour(labels, frame.size, f"The label map of {name}")
        return frame
