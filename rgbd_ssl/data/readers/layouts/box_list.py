"""The reader of `boxes.json`: each frame's files and intrinsics, and each box's centre, size and rotation."""

import json
import os
import posixpath
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.annotations import Annotations, FrameBoxes, derive_annotations
from rgbd_ssl.data.decoders.calibration import parse_intrinsics
from rgbd_ssl.data.decoders.omni3d import translate_field_errors
from rgbd_ssl.data.decoders.units import DepthUnit, parse_unit
from rgbd_ssl.data.frame import Frame
from rgbd_ssl.data.parallel import read_in_parallel
from rgbd_ssl.data.readers.box_agreement import verify_depth_unit
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.pairing import Pair
from rgbd_ssl.data.readers.paths import is_file_with_suffix, resolve_path
from rgbd_ssl.data.readers.split_selection import parse_split_name, select_by_column
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import PathLike, contains_words, read_json
from rgbd_ssl.formats.versions import check_format_version
from rgbd_ssl.geometry.boxes import Boxes

FORMAT_VERSION = 1
BOX_LIST_FILE = "boxes.json"
SCHEMA = '{"frames": [{"rgb", "depth", "K", "boxes": [{"category", "center", "size", "R"}]}]}'
MAX_SIZE_M = 100
MAX_DISTANCE_M = 300
ROTATION_TOLERANCE = 0.02
INVISIBLE_CHARACTERS = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))


def resolve_json_path(path: PathLike) -> Path:
    """The box list in the directory `path` if it has one, and otherwise `path` itself."""
    local_path = resolve_path(path)
    candidate = local_path / BOX_LIST_FILE
    is_box_list = candidate.is_file() and contains_words(candidate, '"frames"', '"center"')
    return candidate if is_box_list else local_path


def can_read(path: PathLike) -> bool:
    """A JSON file with the key "annotations" is Omni3D JSON."""
    json_path = resolve_json_path(path)
    return is_file_with_suffix(json_path, ".json") and not contains_words(json_path, '"annotations"')


def open_dataset(path: PathLike, split: str | None, unit: DepthUnit | None) -> FileDataset:
    json_path = resolve_json_path(path)
    return BoxListDataset(json_path.parent).load_json(json_path, split, unit)


class BoxListDataset(FileDataset):
    layout = "box list"

    def load_json(self, path: Path, split: str | None, unit: DepthUnit | None) -> FileDataset:
        with translate_field_errors(path, SCHEMA):
            content = read_json(path)
            check_format_version(content.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
            entries = [content | entry for entry in content["frames"]]
            all_boxes = (box for entry in entries for box in entry.get("boxes", ()))
            class_names = sorted({parse_category(box["category"], path) for box in all_boxes})
        pairs = []
        splits = {}
        cameras: dict[str, tuple[Tensor, str]] = {}
        self.boxes: dict[str, Boxes] = {}
        self.index_files = [path]
        for frame_number, entry in enumerate(entries, start=1):
            location = f"{path}, frame {frame_number}"
            with translate_field_errors(location, SCHEMA):
                colour = posixpath.normpath(entry["rgb"].replace("\\", "/"))
                depth = posixpath.normpath(entry["depth"].replace("\\", "/"))
                frame_id = os.path.splitext(colour)[0]
                require(frame_id not in self.boxes, f"{location} repeats {colour}. Put all its boxes in one entry.")
                recording = str(entry.get("recording", posixpath.dirname(colour)))
                pairs.append(Pair(frame_id, colour, depth, "", recording))
                cameras[frame_id] = (parse_intrinsics(json.dumps(entry["K"]), f"K in {location}"), location)
                self.boxes[frame_id] = parse_boxes(entry["boxes"], class_names, location)
                if frame_unit := parse_unit(entry.get("depth_scale")):
                    self.frame_units[frame_id] = frame_unit
                splits[frame_id] = parse_split_name(entry.get("split") or "", location, strict=bool(split))
        self.cameras.add_frames(cameras)
        self.mark_used(pairs)
        if split and any(splits.values()):
            self.set_pairs(select_by_column(pairs, splits, split, path), [], None, unit)
        else:
            self.set_pairs(pairs, [], split, unit)
        self.info.source = f"{path}, split {split}" if split else str(path)
        self.info.class_names = class_names
        verify_depth_unit(self, [index for index in range(len(self)) if len(self.boxes[self.get_frame_id(index)])])
        return self

    def read_frame(self, index: int) -> Frame:
        frame = super().read_frame(index)
        frame.boxes = self.boxes[frame.id]
        return frame

    def get_annotations(self) -> Annotations:
        shapes = read_in_parallel(lambda index: self.read_colour(self.get_pair(index)).shape[1:], len(self))
        # An unreadable frame is given the size 1×1, so that its boxes fall outside it.
        sizes = ((1, 1) if isinstance(shape, Exception) else (shape[0], shape[1]) for shape in shapes)
        frame_ids = map(self.get_frame_id, range(len(self)))
        frame_boxes = [
            FrameBoxes(size, self.cameras.intrinsics[frame_id], self.boxes[frame_id])
            for frame_id, size in zip(frame_ids, sizes, strict=True)
        ]
        return derive_annotations("boxes", self.info.class_names, frame_boxes)


def parse_category(value: object, location: object) -> str:
    """The name without invisible characters, and with each run of any white space as one space."""
    text = str(value) if type(value) in (str, int) else ""
    name = " ".join(unicodedata.normalize("NFC", text.translate(INVISIBLE_CHARACTERS)).split())
    require(name, f"{location} has the category {json.dumps(value)[:40]}. Give every box a category name.")
    return name


def parse_boxes(entries: list[dict[str, Any]], class_names: list[str], location: str) -> Boxes:
    """Boxes in the camera frame, in metres."""

    def stack_field(key: str, *shape: int) -> np.ndarray:
        return np.array([box[key] for box in entries], np.float32).reshape(len(entries), *shape)

    def check_field(key: str, is_valid: np.ndarray, problem: str, remedy: str) -> None:
        if not is_valid.all():
            raise InputError(f"{location} has {problem}, got {entries[is_valid.argmin()][key]}. {remedy}")

    centres = stack_field("center", 3)
    sizes = stack_field("size", 3)
    rotations = stack_field("R", 3, 3)
    is_valid_size = ((sizes > 0) & (sizes < MAX_SIZE_M)).all(1)
    check_field("size", is_valid_size, f"a size outside (0, {MAX_SIZE_M})", "Specify it in metres.")
    is_valid_centre = (np.abs(centres) < MAX_DISTANCE_M).all(1)
    check_field("center", is_valid_centre, f"a center beyond ±{MAX_DISTANCE_M}", "Specify it in metres.")
    is_rotation = (np.abs(rotations @ rotations.mT - np.eye(3)) < ROTATION_TOLERANCE).all((1, 2))
    if is_rotation.all():  # The determinant of non-finite values would warn.
        is_rotation = np.linalg.det(rotations) > 0
    check_field(
        "R", is_rotation, "an R that is no rotation", "Its columns must be the object's unit axes, right-handed."
    )
    categories = (parse_category(box["category"], location) for box in entries)
    classes = torch.tensor(list(map(class_names.index, categories)), dtype=torch.int64)
    return Boxes(torch.from_numpy(centres), torch.from_numpy(sizes), torch.from_numpy(rotations), classes)
