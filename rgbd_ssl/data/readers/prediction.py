"""Frames to predict on, which may lack one modality."""

import os
from functools import partial
from pathlib import Path
from typing import Unpack

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.decoders.arrays import IMAGE_SUFFIXES
from rgbd_ssl.data.decoders.colour import ColourDecoder
from rgbd_ssl.data.decoders.depth import align_to_colour, is_applicable, read_samples, read_stored_depth
from rgbd_ssl.data.decoders.sidecars import is_stated_registered
from rgbd_ssl.data.decoders.stated_units import find_stated_units
from rgbd_ssl.data.decoders.units import (
    DepthUnit,
    check_frame_scale,
    convert_to_metres,
    describe_unit,
    get_units_per_metre,
    infer_unit,
    parse_unit,
    subsample_indices,
    subsample_measured,
)
from rgbd_ssl.data.frame import DatasetInfo, Frame, FrameDataset
from rgbd_ssl.data.readers.captures.containers import has_frames
from rgbd_ssl.data.readers.dataset_calibration import open_calibrated
from rgbd_ssl.data.readers.directory_index import MEDIA_SUFFIXES, DirectoryIndex
from rgbd_ssl.data.readers.frame_calibration import FrameCalibration, RawFrame, get_size
from rgbd_ssl.data.readers.pairing import NoPairsError
from rgbd_ssl.data.readers.registry import DatasetPaths, Selection, list_paths, open_dataset
from rgbd_ssl.data.readers.unit_resolution import NON_LINEAR_UNITS
from rgbd_ssl.data.registration_check import check_registration
from rgbd_ssl.data.subsampling import parse_subsampling, subsample_dataset
from rgbd_ssl.errors import require

FrameFiles = tuple[Path | None, Path | None]
"""The colour file and the depth file of one frame."""


def _read_depth_samples(paths: list[Path]) -> list[np.ndarray]:
    return list(read_samples(lambda index: read_stored_depth(paths[index]), range(len(paths))).values())


class PredictionDataset(FrameDataset):
    """Individual files. A missing modality is filled with zeros."""

    def __init__(self, root: Path, files: dict[str, FrameFiles], unit: DepthUnit | None) -> None:
        self.frame_ids = list(files)
        self.files = list(files.values())
        self.info = DatasetInfo(str(root), "files", unit_source="specified" if unit else "stated")
        self.median_m: float | None = None
        self.units = self._resolve_units(root, parse_unit(unit))
        self.info.depth_unit = ", ".join(sorted(map(describe_unit, set(self.units.values())))) or "m"
        self.info.depth_kind = "relative" if "relative" in self.units.values() else "metric"
        colour_files = [path for path, _ in self.files if path]
        self.colour_decoder = ColourDecoder(
            root, [colour_files[index] for index in subsample_indices(len(colour_files))]
        )
        self.root = root
        self.frame_calibration = FrameCalibration(root)

    def _resolve_units(self, root: Path, unit: DepthUnit | None) -> dict[Path, DepthUnit]:
        """The unit of the depth files in each directory. Also sets `median_m` and the unit's source."""
        paths_by_directory: dict[Path, list[Path]] = {}
        for _, path in self.files:
            if path:
                paths_by_directory.setdefault(path.parent, []).append(path)
        units = {}
        medians = []
        statements = {} if unit else find_stated_units(root, (str(path.absolute()) for path in paths_by_directory))
        for directory, paths in paths_by_directory.items():
            samples = _read_depth_samples(paths)
            statement = statements.get(str(directory.absolute()))
            if unit:
                units[directory] = unit
            elif statement and is_applicable(statement, samples):
                units[directory] = statement.unit
            else:
                units[directory] = infer_unit(samples, paths[0] if len(paths) == 1 else directory)
                self.info.unit_source = "assumed"
            if units[directory] not in NON_LINEAR_UNITS:
                scale = get_units_per_metre(units[directory])
                medians += [np.median(values) / scale for values in map(subsample_measured, samples) if values.size]
        self.median_m = float(np.median(medians)) if medians else None
        return units

    def _read_depth(self, path: Path) -> Tensor:
        stored = read_stored_depth(path)
        unit = self.units[path.parent]
        metres = convert_to_metres(stored, unit, path)
        if self.median_m and unit not in NON_LINEAR_UNITS:
            check_frame_scale(stored, unit, self.median_m, path)
        return torch.from_numpy(metres)

    def __len__(self) -> int:
        return len(self.frame_ids)

    def get_frame_id(self, index: int) -> str:
        return self.frame_ids[index]

    def get_fingerprint(self, index: int) -> str:
        return repr(self.files[index])

    def get_paths(self, index: int) -> tuple[str, str]:
        colour_file, depth_file = self.files[index]
        paths = [os.path.relpath(path, self.root) for path in (colour_file, depth_file) if path]
        return paths[0], paths[-1]

    def read_raw_frame(self, index: int) -> RawFrame:
        colour_file, depth_file = self.files[index]
        depth = self._read_depth(depth_file)[None] if depth_file else torch.zeros(1, 0, 0)
        if colour_file:
            rgb = self.colour_decoder.decode_file(colour_file)
        else:
            rgb = torch.zeros(3, *depth.shape[1:], dtype=torch.uint8)
        return RawFrame(self.get_paths(index), rgb, depth if depth_file else torch.zeros(1, *get_size(rgb)))

    def read_frame(self, index: int) -> Frame:
        raw_frame = self.read_raw_frame(index)
        depth, intrinsics = self.frame_calibration.register_depth(raw_frame)
        depth = align_to_colour(depth, get_size(raw_frame.rgb), self.files[index][1])
        return Frame(self.frame_ids[index], raw_frame.rgb, depth, intrinsics=intrinsics)


def _open_files(root: Path, files: dict[str, FrameFiles], unit: DepthUnit | None, selection: Selection) -> FrameDataset:
    is_pair = all(next(iter(files.values())))
    assume_registered = selection.get("assume_registered") or is_stated_registered(root) or not is_pair
    frames = open_calibrated(
        partial(PredictionDataset, root, files), unit, selection.get("intrinsics"), assume_registered
    )
    if not assume_registered:
        check_registration(frames)
    return frames


def _is_single_image(path: Path, depth: Path | None) -> bool:
    """False for an array container that holds both modalities."""
    if not path.name.lower().endswith(MEDIA_SUFFIXES):
        return False
    return bool(depth) or not has_frames(path)


def open_for_prediction(
    path: DatasetPaths,
    depth: Path | None,
    inputs: str,
    split: str | None,
    unit: DepthUnit | None,
    **selection: Unpack[Selection],
) -> FrameDataset:
    """Open a dataset, one image with optional `depth`, or a directory of the single modality that `inputs` names."""
    paths = list_paths(path)
    local_path = Path(paths[0]).expanduser()
    if len(paths) == 1 and _is_single_image(local_path, depth):
        is_selected = selection.get("cameras") or selection.get("subsample")
        require(not is_selected, f"{path} is one image. Remove --cameras and --subsample.")
        require(depth or inputs != "both", f"Pass the depth of {path} with --depth, or its modality with --inputs.")
        files = (None, local_path) if inputs == "depth" and not depth else (local_path, depth)
        return _open_files(local_path.parent, {local_path.stem: files}, unit, selection)
    require(not depth, f"--depth {depth} requires a single colour image, got the dataset {path}. Remove --depth.")
    try:
        return open_dataset(path, split, unit, **selection)
    except NoPairsError:
        if len(paths) > 1 or selection.get("cameras"):
            raise
        names = sorted(DirectoryIndex(local_path).iter_paths()) if local_path.is_dir() and inputs != "both" else []
        names = [name for name in names if inputs == "depth" or name.lower().endswith(IMAGE_SUFFIXES)]
        if not names:
            raise
    files_by_name: dict[str, FrameFiles] = {
        name: (local_path / name, None) if inputs == "colour" else (None, local_path / name) for name in names
    }
    frames = _open_files(local_path, files_by_name, unit, selection)
    subsampling = parse_subsampling(selection.get("subsample"))
    return subsample_dataset(frames, subsampling) if subsampling else frames
