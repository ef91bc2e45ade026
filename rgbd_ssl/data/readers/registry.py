"""The reader registry, which opens a path or a Hub id as a `FrameDataset`.

To add a format, write a module with the two functions of `Reader`, and add it to `READERS`. A format that is
detected from a directory's listing is a `FileDataset` subclass in `directory.DIRECTORY_LAYOUTS` instead, so that
the directory is listed only once.
"""

import itertools
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol, TypedDict, Unpack

from rgbd_ssl.data.concatenation import ConcatenatedDataset
from rgbd_ssl.data.decoders.sidecars import is_stated_registered
from rgbd_ssl.data.decoders.units import DepthUnit, parse_unit
from rgbd_ssl.data.frame import FrameDataset
from rgbd_ssl.data.readers import capture_files, directory, manifest, table_dataset
from rgbd_ssl.data.readers.captures import reader as captures
from rgbd_ssl.data.readers.dataset_calibration import open_calibrated
from rgbd_ssl.data.readers.label_exports import attach_label_exports
from rgbd_ssl.data.readers.layouts import box_list, nerfstudio, nyu, omni3d
from rgbd_ssl.data.readers.pairing import NoPairsError
from rgbd_ssl.data.readers.paths import resolve_path
from rgbd_ssl.data.readers.recording import CameraNotFoundError, RecordingDataset, select_cameras
from rgbd_ssl.data.readers.split_selection import SplitNotFoundError
from rgbd_ssl.data.registration_check import check_registration
from rgbd_ssl.data.split_names import SCORED_SPLITS, is_training_split
from rgbd_ssl.data.subsampling import parse_subsampling, subsample_dataset
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import PathLike


class Reader(Protocol):
    """The interface of a reader module. `path` is the caller's own: unresolved, possibly missing or a Hub id."""

    def can_read(self, path: PathLike) -> bool: ...

    def open_dataset(self, path: PathLike, split: str | None, unit: DepthUnit | None) -> FrameDataset: ...


class RecordingReader(Protocol):
    """A reader that returns a `RecordingDataset`. It applies `cameras` with `recording.select_cameras`."""

    def can_read(self, path: PathLike) -> bool: ...

    def open_dataset(
        self, path: PathLike, split: str | None, unit: DepthUnit | None, cameras: Sequence[str]
    ) -> FrameDataset: ...


RECORDING_READERS: tuple[RecordingReader, ...] = (captures, capture_files)
"""In order of precedence, before `READERS`."""

READERS: tuple[Reader, ...] = (
    table_dataset,
    manifest,
    nyu,
    nerfstudio,
    box_list,
    omni3d,
    directory,
)
"""In order of precedence. `directory` accepts any directory, so it is last."""


type DatasetPaths = PathLike | Sequence[PathLike]


class Selection(TypedDict, total=False):
    """The keywords of `open_dataset` that select and calibrate the frames within a split."""

    cameras: str | Sequence[str] | None
    subsample: str | int | None
    intrinsics: PathLike | None
    assume_registered: bool


def list_paths(path: DatasetPaths) -> list[PathLike]:
    return list(path) if isinstance(path, Sequence) and not isinstance(path, str) else [path]


def open_dataset(
    path: DatasetPaths,
    split: str | None = None,
    depth_unit: DepthUnit | None = None,
    *,
    cameras: str | Sequence[str] | None = None,
    subsample: str | int | None = None,
    intrinsics: PathLike | None = None,
    assume_registered: bool = False,
) -> FrameDataset:
    """Open a recording, a directory, a manifest, a parquet file or a Hugging Face dataset id, or a list of them.

    `cameras` selects cameras or topics by name. `subsample` is an interval ("0.5s"), a rate ("2hz"), a frame count
    (500) or a fraction ("1/10"). Frames are decoded when they are indexed: opening reads only a sample of them.

    `intrinsics` is a calibration file, a directory of them, or "fx,fy,cx,cy", and replaces the dataset's own.
    `assume_registered` uses depth as it is stored: it is neither registered to colour nor checked.
    """
    unit = parse_unit(depth_unit)
    subsampling = parse_subsampling(subsample)
    camera_texts = [cameras] if isinstance(cameras, str) else cameras or []
    camera_names = [name.strip() for text in camera_texts for name in text.split(",")]
    require(all(camera_names), f"cameras must be names separated by commas, got {cameras!r}.")
    paths = list_paths(path)
    require(paths, "The list of datasets is empty. Pass at least one path.")
    open_source = partial(_open_source, unit=unit, intrinsics=intrinsics, assume_registered=assume_registered)
    if len(paths) == 1:
        frames = open_source(paths[0], split, camera_names)
    else:
        frames = _open_sources(paths, split, camera_names, open_source)
    return subsample_dataset(frames, subsampling) if subsampling else frames


def _open_source(
    path: PathLike,
    split: str | None,
    cameras: Sequence[str],
    unit: DepthUnit | None,
    intrinsics: PathLike | None,
    assume_registered: bool,
) -> FrameDataset:
    assume_registered = assume_registered or is_stated_registered(resolve_path(path))
    frames = open_calibrated(partial(_call_reader, path, split, cameras=cameras), unit, intrinsics, assume_registered)
    is_selected = not cameras or isinstance(frames, RecordingDataset) or table_dataset.can_read(path)
    frames = attach_label_exports(frames, path)
    if not is_selected:
        frames = _select_recordings(frames, cameras)
    if not assume_registered:
        check_registration(frames)
    if cameras:
        frames.info.source += f", cameras {','.join(cameras)}"
    return frames


def _call_reader(path: PathLike, split: str | None, unit: DepthUnit | None, cameras: Sequence[str]) -> FrameDataset:
    for recording_reader in RECORDING_READERS:
        if recording_reader.can_read(path):
            return recording_reader.open_dataset(path, split, unit, cameras)
    if cameras and table_dataset.can_read(path):
        with suppress(CameraNotFoundError):  # They may name values of the recording column instead of columns.
            return table_dataset.open_dataset(path, split, unit, cameras)
        return _select_recordings(table_dataset.open_dataset(path, split, unit), cameras)
    for reader in READERS:
        if reader.can_read(path):
            try:
                if reader is directory:
                    return directory.open_dataset(path, split, unit, cameras)
                return reader.open_dataset(path, split, unit)
            except NoPairsError:
                if reader is not directory or not capture_files.find_captures(path):
                    raise
            return capture_files.open_dataset(path, split, unit, cameras)
    require(resolve_path(path).exists(), f"{path} does not exist. Check the path; a Hub dataset is named owner/name.")
    raise InputError(
        f"{path} is not a dataset. Pass its directory, a recording such as a .bag or .mcap file, "
        "or a .csv, .json, .parquet or .mat file."
    )


def _select_recordings(frames: FrameDataset, cameras: Sequence[str]) -> FrameDataset:
    """Among image files, each camera is a recording."""
    recordings = list(map(frames.get_recording, range(len(frames))))
    selected = set(select_cameras(sorted(set(recordings)), cameras, frames.info.source))
    return frames[[index for index, name in enumerate(recordings) if name in selected]]


def _open_sources(
    paths: list[PathLike], split: str | None, cameras: Sequence[str], open_source: Callable[..., FrameDataset]
) -> FrameDataset:
    """The datasets that have `split`. One without any split is all training data.

    A dataset that has none of `cameras` is read whole, so that a selection in a bag leaves the others unchanged.
    """
    names = _create_dataset_names(paths)
    parts: dict[str, FrameDataset] = {}
    split_errors: dict[str, SplitNotFoundError] = {}
    camera_errors: list[CameraNotFoundError] = []

    def open_part(path: PathLike, part_split: str | None) -> FrameDataset:
        part_cameras = list(cameras)
        errors = []
        while True:
            try:
                frames = open_source(path, part_split, part_cameras)
            except CameraNotFoundError as error:
                part_cameras.remove(error.camera)
                errors.append(error)
            else:
                camera_errors.extend(errors)
                return frames

    for name, path in zip(names, paths, strict=True):
        try:
            parts[name] = open_part(path, split)
        except SplitNotFoundError as error:
            split_errors[name] = error
    if not parts:
        raise next(iter(split_errors.values()))
    if is_training_split(split):
        for name, path in zip(names, paths, strict=True):
            if name in split_errors and not _has_scored_split(path, open_part):
                parts[name] = open_part(path, None)
    for camera_error in camera_errors:
        if sum(other.camera == camera_error.camera for other in camera_errors) == len(paths):
            raise camera_error
    names = [name for name in names if name in parts]
    return ConcatenatedDataset([parts[name] for name in names], names)


def _has_scored_split(path: PathLike, open_split: Callable[[PathLike, str], FrameDataset]) -> bool:
    for name in SCORED_SPLITS:
        with suppress(SplitNotFoundError):
            open_split(path, name)
            return True
    return False


def _create_dataset_names(paths: list[PathLike]) -> list[str]:
    """The fewest trailing path components that distinguish the datasets."""
    resolved_paths = list(map(resolve_path, paths))
    for path in resolved_paths:
        require(resolved_paths.count(path) == 1, f"The dataset {path} is listed twice. List it once.")
    stems = [path.stem if path.is_file() else path.name for path in resolved_paths]
    candidates = (
        ["/".join(path.parts[-count:]).lstrip("/") for path in resolved_paths] for count in itertools.count(1)
    )
    return next(names for names in itertools.chain([stems], candidates) if len(set(names)) == len(names))


def open_scored_split(
    path: DatasetPaths,
    depth_unit: DepthUnit | None,
    names: Sequence[str] = SCORED_SPLITS,
    **selection: Unpack[Selection],
) -> FrameDataset | None:
    """Open the first split in `names` that the dataset has, or return None."""
    for name in names:
        with suppress(SplitNotFoundError):
            return open_dataset(path, name, depth_unit, **selection)
    return None


def open_for_scoring(
    path: DatasetPaths, split: str | None, depth_unit: DepthUnit | None, **selection: Unpack[Selection]
) -> FrameDataset:
    """Open `split`. If it is None, open val, or else test, or else every frame."""
    scored_frames = None if split else open_scored_split(path, depth_unit, **selection)
    return scored_frames or open_dataset(path, split, depth_unit, **selection)
