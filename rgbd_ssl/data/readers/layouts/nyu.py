"""The reader of NYU Depth V2's labelled MAT file."""

from pathlib import Path

import numpy as np
import torch

from rgbd_ssl.data.decoders.calibration import parse_intrinsics
from rgbd_ssl.data.decoders.colour import convert_colour_array
from rgbd_ssl.data.decoders.labels import convert_label_array
from rgbd_ssl.data.decoders.matlab import read_variable
from rgbd_ssl.data.decoders.units import DepthUnit, convert_to_metres, describe_unit
from rgbd_ssl.data.frame import DatasetInfo, DepthKind, Frame, FrameDataset
from rgbd_ssl.data.readers.paths import is_file_with_suffix, resolve_index_file
from rgbd_ssl.data.readers.split_selection import SplitNotFoundError
from rgbd_ssl.data.split_names import match_split_names
from rgbd_ssl.errors import InputError, UnreadableFileError, get_first_line, require
from rgbd_ssl.files import PathLike

LABELLED_FILE = "nyu_depth_v2_labeled.mat"
INTRINSICS = "518.8579 519.4696 325.5824 253.7362"
"""fx, fy, cx, cy in pixels."""
MAX_PIXELS = 640 * 480


def can_read(path: PathLike) -> bool:
    return is_file_with_suffix(resolve_index_file(path, [LABELLED_FILE]), ".mat")


def open_dataset(path: PathLike, split: str | None, unit: DepthUnit | None) -> FrameDataset:
    return NyuDataset(resolve_index_file(path, [LABELLED_FILE]), split, unit)


class NyuDataset(FrameDataset):
    """Uses the in-painted `depths`. `splits.mat` and `classMapping40.mat` are read from the same directory."""

    def __init__(self, path: Path, split: str | None, unit: DepthUnit | None) -> None:
        import h5py

        self.path = path
        self.unit = unit or "m"
        try:
            with h5py.File(path, "r") as file:
                frame_count, width, height = file["depths"].shape
                if file["images"].shape != (frame_count, 3, width, height) or width * height > MAX_PIXELS:
                    raise ValueError(f"images has the shape {file['images'].shape}, and depths {file['depths'].shape}")
                references = np.ravel(file.get("scenes", []))
                self.scenes = ["".join(map(chr, np.ravel(file[reference]))) for reference in references]
        except (OSError, KeyError, ValueError) as error:
            raise InputError(
                f"{path} is not NYUv2's {LABELLED_FILE}, or is truncated: {get_first_line(error)}."
            ) from error
        self.row_indices = self._read_split(split, frame_count) if split else np.arange(frame_count)
        mapping_path = path.with_name("classMapping40.mat")
        self.class_mapping = (
            np.insert(read_variable(mapping_path, "mapClass"), 0, 0) if mapping_path.is_file() else None
        )
        source = f"{path}, split {split}" if split else str(path)
        depth_kind: DepthKind = "relative" if self.unit == "relative" else "metric"
        self.info = DatasetInfo(source, "NYUv2", describe_unit(self.unit), depth_kind, ignore_label=0)
        self.info.unit_source = "specified" if unit else "stated"

    def _read_split(self, split: str, frame_count: int) -> np.ndarray:
        path = self.path.with_name("splits.mat")
        if not path.is_file():
            raise SplitNotFoundError(f"{self.path}, without splits.mat beside it,", split, [])
        names = match_split_names(split, ("train", "test"))
        if not names:
            raise SplitNotFoundError(path, split, ["train", "test"])
        row_indices = read_variable(path, f"{names[0]}Ndxs").astype(np.int64) - 1
        require(
            row_indices.min() >= 0 and row_indices.max() < frame_count,
            f"{path} lists frames {row_indices.min() + 1} to {row_indices.max() + 1}, but "
            f"{self.path} has {frame_count}. Use the official splits.mat.",
        )
        return row_indices

    def __len__(self) -> int:
        return len(self.row_indices)

    def get_frame_id(self, index: int) -> str:
        return f"{self.row_indices[index] + 1:04d}"

    def get_recording(self, index: int) -> str:
        return self.scenes[self.row_indices[index]] if self.scenes else ""

    def read_frame(self, index: int) -> Frame:
        import h5py

        row_index = self.row_indices[index]
        name = f"{self.path}, frame {self.get_frame_id(index)}"
        try:
            # Opened per frame, because an HDF5 handle does not survive a fork.
            with h5py.File(self.path, "r") as file:
                rgb = file["images"][row_index].T
                depth = file["depths"][row_index].T
                labels = file["labels"][row_index].T if "labels" in file else None
        except OSError as error:
            raise UnreadableFileError(
                f"Cannot read {name}: {get_first_line(error)}. Download the file again."
            ) from error
        metres = torch.from_numpy(np.ascontiguousarray(convert_to_metres(depth, self.unit, name)))
        frame = Frame(self.get_frame_id(index), convert_colour_array(rgb), metres[None], self.get_recording(index))
        frame.intrinsics = parse_intrinsics(INTRINSICS, name)
        frame.depth_kind = self.info.depth_kind
        if labels is not None:
            frame.labels = convert_label_array(labels if self.class_mapping is None else self.class_mapping[labels])
        return frame

    def get_fingerprint(self, index: int) -> str:
        status = self.path.stat()
        is_unmapped = self.class_mapping is None
        return f"{status.st_size} {status.st_ctime_ns} {self.row_indices[index]} {self.unit} {is_unmapped}"
