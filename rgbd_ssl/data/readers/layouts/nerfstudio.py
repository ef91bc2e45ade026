"""nerfstudio's transforms.json, and the Instant NGP format that it extends."""

import math
import posixpath
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from rgbd_ssl.data.decoders.arrays import PILLOW_FORMATS
from rgbd_ssl.data.decoders.depth import is_applicable
from rgbd_ssl.data.decoders.omni3d import translate_field_errors
from rgbd_ssl.data.decoders.stated_units import UNIT_NAMES, StatedUnit
from rgbd_ssl.data.decoders.units import DepthUnit
from rgbd_ssl.data.frame import FrameDataset, UnitSource
from rgbd_ssl.data.readers.directory_index import MEDIA_SUFFIXES, DirectoryIndex, get_stem, join_path
from rgbd_ssl.data.readers.layouts.frame_cameras import FrameCameraDataset
from rgbd_ssl.data.readers.names import parse_directory, strip_colour_affix
from rgbd_ssl.data.readers.pairing import Pair, find_unpaired, pair_by_name
from rgbd_ssl.data.readers.paths import is_file_with_suffix, resolve_path
from rgbd_ssl.data.readers.split_selection import SplitNotFoundError, select_by_column
from rgbd_ssl.data.split_names import get_canonical_split
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import PathLike, contains_words, read_json
from rgbd_ssl.geometry.calibration import Camera

SCHEMA = '{"fl_x", "fl_y", "cx", "cy", "w", "h", "frames": [{"file_path", "depth_file_path"}]}'
DEPTH_KEYS = ("depth_file_path", "depth_path")
SCALE_KEYS = ("depth_unit_scale_factor", "integer_depth_scale")
"""Metres per stored unit."""
DISTORTION_MODELS = {
    "OPENCV": ("plumb_bob", ("k1", "k2", "p1", "p2", "k3")),
    "PINHOLE": ("plumb_bob", ()),
    "SIMPLE_PINHOLE": ("plumb_bob", ()),
    "OPENCV_FISHEYE": ("equidistant", ("k1", "k2", "k3", "k4")),
}
_FILE_NAME = re.compile(r"transforms(?:_(?P<split>train|val|test))?\.json")

type Entry = dict[str, Any]
"""A frame's fields, and those at the top of the file that the frame does not override."""


def _is_transforms_file(path: Path) -> bool:
    return is_file_with_suffix(path, ".json") and contains_words(path, '"frames"', '"file_path"')


def can_read(path: PathLike) -> bool:
    """Only for a file, under any name. A directory is recognised from its listing."""
    local_path = resolve_path(path)
    return _is_transforms_file(local_path) and not contains_words(local_path, '"annotations"')


def open_dataset(path: PathLike, split: str | None, unit: DepthUnit | None) -> FrameDataset:
    local_path = resolve_path(path)
    frames = NerfstudioDataset(local_path.parent)
    frames.index_files = [local_path]
    frames.load_directory(DirectoryIndex(frames.root), split, unit)
    frames.info.source = f"{local_path}, split {split}" if split else str(local_path)
    return frames


def _find_transforms_files(tree: DirectoryIndex) -> list[Path]:
    """A scene's transforms.json precedes its files of single splits, which may repeat its frames."""
    names = (join_path(directory, name) for directory, names in tree.others.items() for name in names if name[0] == "t")
    paths = (tree.root / name for name in sorted(names) if _FILE_NAME.fullmatch(posixpath.basename(name)))
    return list(filter(_is_transforms_file, paths))


class NerfstudioDataset(FrameCameraDataset):
    """`mask_path` excludes pixels from a reconstruction, so it gives no labels."""

    layout = "nerfstudio"

    @classmethod
    def can_read(cls, tree: DirectoryIndex) -> bool:
        return bool(_find_transforms_files(tree))

    def find_pairs(self, tree: DirectoryIndex) -> tuple[list[Pair], list[str]]:
        self.index_files = self.index_files or _find_transforms_files(tree)
        self.splits: dict[str, str] = {}
        self._named_pairs: dict[str, Pair] = {}
        with suppress(InputError):  # Ambiguous names do not matter if the entries name their depth files.
            self._named_pairs = {pair.colour: pair for pair in pair_by_name(tree)[0]}
        pairs: dict[str, Pair] = {}
        for path in self.index_files:
            with translate_field_errors(path, SCHEMA):
                self._read_transforms(path, pairs)
        pairs = pairs or self._named_pairs  # The images may have been renamed since.
        self._named_pairs = {}
        if not self.frame_cameras:
            self.find_cameras(tree)
        return list(pairs.values()), find_unpaired(tree.iter_paths(), pairs.values())

    def _read_transforms(self, path: Path, pairs: dict[str, Pair]) -> None:
        """Add to `pairs`, which is keyed by colour file."""
        content = read_json(path)
        directory = "/".join(path.parent.relative_to(self.root).parts)
        self.used_paths.add(join_path(directory, path.name))
        splits = {
            self._resolve_image(directory, name): split
            for split in ("train", "test", "val")
            for name in content.get(f"{split}_filenames", ())
        }
        file_split = get_canonical_split(path.stem.removeprefix("transforms_"))
        entries = [content | entry for entry in content["frames"]]
        colours = [self._resolve_image(directory, entry["file_path"]) for entry in entries]
        # Stems repeat across cameras' directories, and across those of splits.
        is_named_by_directory = bool(file_split) or len(set(map(posixpath.dirname, colours))) > 1
        for entry, colour in zip(entries, colours, strict=True):
            pair = pairs.get(colour) or self._create_pair(entry, colour, directory, is_named_by_directory)
            if pair is None:
                continue
            pairs[colour] = pair
            self.splits[pair.id] = splits.get(colour) or file_split or self.splits.get(pair.id, "")
            try:
                self._read_calibration(entry, pair)
            except InputError as error:
                raise InputError(f"{path}, frame {entry['file_path']}: {error}") from error

    def _resolve_image(self, directory: str, name: str) -> str:
        """Relative to the root. Instant NGP and Blender omit the suffix."""
        path = posixpath.normpath(posixpath.join(directory, name.replace("\\", "/")))
        if path.lower().endswith(MEDIA_SUFFIXES):
            return path
        return next((path + suffix for suffix in MEDIA_SUFFIXES if (self.root / (path + suffix)).is_file()), path)

    def _create_pair(self, entry: Entry, colour: str, directory: str, is_named_by_directory: bool) -> Pair | None:
        """None if the frame has no depth, or if its colour file was removed, which the tools also tolerate."""
        named_pair = self._named_pairs.get(colour, Pair("", colour, ""))
        depth_names = (self._resolve_image(directory, entry[key]) for key in DEPTH_KEYS if entry.get(key))
        depth = next(depth_names, named_pair.depth)
        if not depth or not (self.root / colour).is_file():
            return None
        is_mask = named_pair.labels == self._resolve_image(directory, entry.get("mask_path") or "none.png")
        _, group, camera, _ = parse_directory(posixpath.dirname(colour), ["colour"])
        recording = "/".join(filter(None, (group, camera))) if is_named_by_directory else directory
        frame_id = join_path(recording, strip_colour_affix(get_stem(posixpath.basename(colour))))
        return Pair(frame_id, colour, depth, "" if is_mask else named_pair.labels, recording)

    def _read_calibration(self, entry: Entry, pair: Pair) -> None:
        for key in filter(entry.__contains__, SCALE_KEYS):
            require(0 < float(entry[key]) < math.inf, f"{key} must be positive metres per unit, got {entry[key]}.")
            units_per_metre = float(f"{1 / float(entry[key]):.7g}")
            self.frame_units[pair.id] = UNIT_NAMES.get(units_per_metre, units_per_metre)
        name = "OPENCV_FISHEYE" if entry.get("is_fisheye") else entry.get("camera_model", "OPENCV")
        require(
            name in DISTORTION_MODELS,
            f"camera_model must be one of {', '.join(DISTORTION_MODELS)}, got {name!r}. Export perspective images.",
        )
        if "fl_x" not in entry and "camera_angle_x" not in entry:
            return
        height, width = (int(entry["h"]), int(entry["w"])) if "w" in entry else self._read_size(pair)
        fx = float(entry["fl_x"]) if "fl_x" in entry else width / 2 / math.tan(entry["camera_angle_x"] / 2)
        cx = entry.get("cx", (width - 1) / 2)
        cy = entry.get("cy", (height - 1) / 2)
        model, keys = DISTORTION_MODELS[name]
        intrinsics = np.array([[fx, 0, cx], [0, entry.get("fl_y", fx), cy], [0, 0, 1]], np.float64)
        distortion = tuple(entry.get(key, 0) for key in keys)
        self.frame_cameras[pair.id] = Camera(intrinsics, (height, width), distortion, model)

    def _read_size(self, pair: Pair) -> tuple[int, int]:
        """Height and width, from the image's header."""
        try:
            with Image.open(self.root / pair.colour, formats=PILLOW_FORMATS) as image:
                return image.height, image.width
        except OSError as error:
            raise InputError(f"Cannot read the size of {pair.colour}. State w and h, or replace the file.") from error

    def select_split(self, pairs: list[Pair], split: str) -> list[Pair]:
        if any(self.splits.values()):
            with suppress(SplitNotFoundError):
                return select_by_column(pairs, self.splits, split, self.index_files[0])
        return super().select_split(pairs, split)

    def infer_unit(self, samples: list[np.ndarray]) -> tuple[DepthUnit, UnitSource]:
        """The format specifies millimetres, but float files often hold metres."""
        if is_applicable(StatedUnit("mm", self.index_files[0]), samples):
            return "mm", "stated"
        return super().infer_unit(samples)
