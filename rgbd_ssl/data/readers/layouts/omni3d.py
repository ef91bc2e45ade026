"""The reader of Omni3D JSON whose image entries have a `depth_path`."""

import json
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.annotations import Annotations
from rgbd_ssl.data.decoders.calibration import check_intrinsics
from rgbd_ssl.data.decoders.omni3d import read_omni3d, translate_field_errors
from rgbd_ssl.data.decoders.units import DepthUnit, parse_unit
from rgbd_ssl.data.frame import Frame
from rgbd_ssl.data.readers.box_agreement import verify_depth_unit
from rgbd_ssl.data.readers.camera_index import are_crops
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.layouts.box_list import resolve_json_path
from rgbd_ssl.data.readers.pairing import Pair
from rgbd_ssl.data.readers.paths import is_file_with_suffix
from rgbd_ssl.data.readers.split_selection import SplitNotFoundError
from rgbd_ssl.data.split_names import match_split_names
from rgbd_ssl.errors import InputError, UnreadableFileError, require
from rgbd_ssl.files import PathLike, contains_words

_PATH_FIELD = re.compile(rb'"(?:file|depth)_path"\s*:\s*("[^"\\]*(?:\\.[^"\\]*)*")')


def can_read(path: PathLike) -> bool:
    source = resolve_json_path(path)
    if source.is_dir():
        return bool(find_annotation_files(source))
    return is_file_with_suffix(source, ".json") and contains_words(source, '"annotations"')


def open_dataset(path: PathLike, split: str | None, unit: DepthUnit | None) -> FileDataset:
    source = resolve_json_path(path)
    if source.is_dir():
        return Omni3dDataset(source).load_json(find_annotation_files(source), source, split, unit)
    return Omni3dDataset(source.parent).load_json([source], source, split, unit)


def get_split_name(path: Path) -> str:
    return path.stem.rpartition("_")[2].lower()


def find_annotation_files(directory: Path) -> list[Path]:
    return [
        path
        for path in sorted(directory.glob("[!.]*.json"))
        if contains_words(path, '"depth_path"', '"K"', '"annotations"')
    ]


def select_files(files: list[Path], split: str | None, source: Path) -> list[Path]:
    """The `files` whose stems end with `split`. train+val selects the union."""
    if not split:
        return files
    available = sorted(set(map(get_split_name, files)))
    selected: set[str] = set()
    for name in split.split("+"):
        matches = match_split_names(name, available)
        if not matches:
            raise SplitNotFoundError(source, name, available)
        selected.update(matches)
    return [path for path in files if get_split_name(path) in selected]


class Omni3dDataset(FileDataset):
    layout = "Omni3D"

    def load_json(self, files: list[Path], source: Path, split: str | None, unit: DepthUnit | None) -> FileDataset:
        annotations, entries = read_omni3d(select_files(files, split, source))
        require(
            entries and all("depth_path" in entry for entry in entries),
            f"{source} names no depth for its images. Run rgbd-ssl omni3d-depth, or give each image a depth_path.",
        )
        with translate_field_errors(source, "Omni3D JSON, with a file_path and a depth_path for each image"):
            pairs = [_create_pair(entry["file_path"], entry["depth_path"]) for entry in entries]
            units = [parse_unit(entry.get("depth_scale")) for entry in entries]
        row_by_id = {pair.id: row for row, pair in enumerate(pairs)}
        for row, pair in enumerate(pairs):
            if row_by_id[pair.id] != row:
                raise InputError(f"{source} lists an image file twice: {pair.colour}. Keep one entry.")
        # Omni3D's own paths are relative to the parent of the directory of its JSON files.
        self.has_shared_root = not any((self.root / pair.colour).exists() for pair in pairs[:16])
        if self.has_shared_root:
            self.root = self.root.parent
        _check_cameras(annotations.images, pairs, source)
        self.frame_units = {pair.id: scale for pair, scale in zip(pairs, units, strict=True) if scale}
        self.index_files = files
        self.set_pairs(pairs, [], None, unit)
        self.index_by_id = {self.get_frame_id(index): index for index in range(len(self))}
        self.annotations = annotations.select_images(np.array([row_by_id[frame_id] for frame_id in self.index_by_id]))
        self.info.source = f"{source}, split {split}" if split else str(source)
        self.info.class_names = list(self.annotations.categories.values())
        reliable_objects = self.annotations.objects[~self.annotations.objects["unreliable"]]
        verify_depth_unit(self, np.unique(reliable_objects["image"]).tolist())
        return self

    def count_unused_files(self) -> dict[str, int]:
        """Nothing is counted in a shared root: it holds whole source datasets, so listing it is unbounded."""
        if self.has_shared_root:
            return {}
        try:
            for json_path in {*self.index_files, *find_annotation_files(self.root)}:
                self.used_paths.add(json_path.name)
                for path in _iter_listed_paths(json_path):
                    self.used_paths.add(posixpath.normpath(path.replace("\\", "/")).removeprefix(f"{self.root}/"))
        except OSError:  # Opening one JSON file does not require the others to be readable.
            return {}
        return super().count_unused_files()

    def get_annotations(self) -> Annotations:
        return self.annotations

    def get_intrinsics(self, pair: Pair) -> Tensor:
        return torch.from_numpy(self.annotations.images["intrinsics"][self.index_by_id[pair.id]].astype(np.float32))

    def read_frame(self, index: int) -> Frame:
        pair = self.get_pair(index)
        if pair.depth:
            frame = super().read_frame(index)
        else:
            rgb = self.read_colour(pair)
            frame = Frame(pair.id, rgb, torch.zeros(1, *rgb.shape[1:]), pair.recording, self.get_intrinsics(pair))
        height, width = self.annotations.images["size"][index]
        if frame.size != (height, width):
            raise UnreadableFileError(
                f"{self.root / pair.colour} is {frame.size[1]}×{frame.size[0]}, but its intrinsics and boxes are "
                f"for {width}×{height}. Use the image that was annotated."
            )
        frame.boxes = self.annotations.get_usable_boxes(index)
        return frame


def _check_cameras(images: np.ndarray, pairs: list[Pair], source: Path) -> None:
    """Check each image's K against its stated size, which `read_frame` compares with the file's."""
    intrinsics = images["intrinsics"]
    if are_crops(intrinsics[:, :2, 2].round().tolist()):
        return
    sizes = images["size"]
    cameras = np.concatenate([intrinsics.reshape(-1, 9), sizes], axis=1)
    _, distinct_rows = np.unique(cameras, axis=0, return_index=True)
    for row in sorted(distinct_rows.tolist()):
        height, width = sizes[row].tolist()
        # A stated size of 0 is reported by `read_frame`.
        if height > 0 and width > 0:
            name = f"{source}, image {pairs[row].colour}"
            check_intrinsics(torch.tensor(intrinsics[row].tolist()), (height, width), name)


def _iter_listed_paths(json_path: Path) -> Iterator[str]:
    """Every `file_path` and `depth_path`, without parsing the annotations of a split that was not requested."""
    for match in _PATH_FIELD.finditer(json_path.read_bytes()):
        with suppress(ValueError):
            yield json.loads(match[1])


def _create_pair(colour: str, depth: str | None) -> Pair:
    colour = posixpath.normpath(colour.replace("\\", "/"))
    return Pair(os.path.splitext(colour)[0], colour, (depth or "").replace("\\", "/"), "", posixpath.dirname(colour))
