"""BOP: `scene_camera.json` gives each image's intrinsics and depth scale, and `scene_gt.json` its objects.
`mask_visib/` holds the visible pixels of each of them.

A scene with several cameras adds `_CAMTYPE` to the names of these files and of its image directories.
"""

import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.annotations import Annotations, FrameBoxes, derive_annotations
from rgbd_ssl.data.decoders.bop_poses import find_models, read_models, read_object_ids, read_poses
from rgbd_ssl.data.decoders.colour import decode_colour
from rgbd_ssl.data.decoders.depth import align_to_colour
from rgbd_ssl.data.decoders.labels import convert_label_array
from rgbd_ssl.data.decoders.units import DepthUnit, describe_unit
from rgbd_ssl.data.frame import Frame
from rgbd_ssl.data.readers.directory_index import DirectoryIndex, join_path
from rgbd_ssl.data.readers.file_dataset import FileDataset
from rgbd_ssl.data.readers.mask_labels import MaskFile
from rgbd_ssl.data.readers.pairing import Pair, find_unpaired, pair_by_stem
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import read_json
from rgbd_ssl.geometry.boxes import Boxes

_CAMERA_FILE = re.compile(r"scene_camera(_.+)?\.json")


class Calibration(NamedTuple):
    camera_suffix: str
    """`_CAMTYPE`, or empty."""
    units_per_metre: float
    intrinsics: tuple[float, ...]
    """The row-major 3×3 matrix, in pixels."""


def _list_camera_suffixes(tree: DirectoryIndex) -> dict[str, list[str]]:
    """The `_CAMTYPE` suffixes of each scene directory."""
    suffixes: dict[str, list[str]] = {}
    for scene, names in tree.others.items():
        for match in filter(None, map(_CAMERA_FILE.fullmatch, names)):
            suffixes.setdefault(scene, []).append(match[1] or "")
    return suffixes


def _get_image_id(pair: Pair) -> int:
    return int(pair.id.rpartition("/")[2])


def _get_class_name(object_id: int) -> str:
    return f"obj_{object_id:06d}"


def _get_mask_path(directory: str, pair: Pair, instance_index: int) -> str:
    return f"{directory}/{_get_image_id(pair):06d}_{instance_index:06d}.png"


def _parse_calibration(cameras: dict, pair: Pair, suffix: str, path: Path) -> Calibration:
    try:
        camera = cameras[str(_get_image_id(pair))]
        units_per_metre = 1000 / camera["depth_scale"]
        intrinsics = tuple(float(camera["cam_K"][index]) for index in range(9))
    except (LookupError, TypeError, ValueError, ArithmeticError) as error:
        raise InputError(f"{path} lacks cam_K or depth_scale for {pair.colour}. Restore it.") from error
    if not 0 < units_per_metre < math.inf:
        raise InputError(f"{path} has depth_scale {camera['depth_scale']} for {pair.colour}. It must be positive.")
    return Calibration(suffix, units_per_metre, intrinsics)


class BopDataset(FileDataset):
    layout = "BOP"

    def __init__(self, root: Path) -> None:
        super().__init__(root)
        self.calibration: dict[str, Calibration] = {}
        """By frame id."""
        models_path = find_models(root)
        self.models = read_models(models_path) if models_path else {}
        self.instances: dict[str, tuple[int, ...]] = {}
        """By frame id, the object id of each instance, if all of their visible masks exist."""
        self.mask_directories: dict[Path, str] = {}
        """By the path of the poses."""
        self.object_ids = list(self.models)

    @classmethod
    def can_read(cls, tree: DirectoryIndex) -> bool:
        return bool(_list_camera_suffixes(tree))

    def find_pairs(self, tree: DirectoryIndex) -> tuple[list[Pair], list[str]]:
        pairs: list[Pair] = []
        files: list[str] = []
        interned: dict[Calibration, Calibration] = {}
        for scene, suffixes in _list_camera_suffixes(tree).items():
            for suffix in sorted(suffixes):
                path = self.root / scene / f"scene_camera{suffix}.json"
                cameras = read_json(path)
                # The directories of a scene's only camera are unambiguous without the suffix.
                directory_suffix = (
                    "" if len(suffixes) == 1 and join_path(scene, f"depth{suffix}") not in tree.media else suffix
                )
                colours = tree.get_paths_by_stem(join_path(scene, f"rgb{directory_suffix}"))
                if not colours:
                    colours = tree.get_paths_by_stem(join_path(scene, f"gray{directory_suffix}"))
                depths = tree.get_paths_by_stem(join_path(scene, f"depth{directory_suffix}"))
                files += [*colours.values(), *depths.values()]
                first_index = len(pairs)
                for pair in pair_by_stem(
                    colours, depths, join_path(scene, directory_suffix[1:]) if directory_suffix else scene
                ):
                    calibration = _parse_calibration(cameras, pair, suffix, path)
                    self.calibration[pair.id] = interned.setdefault(calibration, calibration)
                    self.layout_unit = calibration.units_per_metre
                    pairs.append(pair._replace(recording=scene))
                self._find_masks(tree, pairs[first_index:], join_path(scene, f"mask_visib{directory_suffix}"))
        labelled_ids = {object_id for object_ids in self.instances.values() for object_id in object_ids}
        self.object_ids += sorted(labelled_ids.difference(self.object_ids))
        return pairs, find_unpaired(files, pairs)

    def _find_masks(self, tree: DirectoryIndex, pairs: list[Pair], directory: str) -> None:
        """`pairs` are those of one scene and camera."""
        if not pairs or directory not in tree.media or not self._get_poses_path(pairs[0]).is_file():
            return
        poses_path = self._get_poses_path(pairs[0])
        self.mask_directories[poses_path] = directory
        object_ids = read_object_ids(poses_path)
        existing_paths = {join_path(directory, name) for name in tree.media[directory]}
        for pair in pairs:
            instances = object_ids.get(_get_image_id(pair))
            paths = [_get_mask_path(directory, pair, index) for index in range(len(instances or ()))]
            if instances is not None and existing_paths.issuperset(paths):
                self.instances[pair.id] = tuple(instances)
                self.used_paths.update(paths)

    def _list_masks(self, pair: Pair) -> list[tuple[int, MaskFile]]:
        """The class index and the visible mask of each instance."""
        directory = self.mask_directories.get(self._get_poses_path(pair), "")
        return [
            (self.object_ids.index(object_id), MaskFile(self.root / _get_mask_path(directory, pair, index), {}))
            for index, object_id in enumerate(self.instances.get(pair.id, ()))
        ]

    def _read_labels(self, pair: Pair, size: tuple[int, int]) -> Tensor:
        labels = np.full(size, len(self.object_ids))
        for class_index, mask in self._list_masks(pair):
            labels[align_to_colour(mask.read_labels(size), size, mask.path).numpy() != 0] = class_index
        return convert_label_array(labels)

    def has_labels(self, index: int) -> bool:
        return self.get_frame_id(index) in self.instances

    def get_fingerprint(self, index: int) -> str:
        if not self.has_labels(index):
            return super().get_fingerprint(index)
        masks = [(class_index, mask.get_fingerprint()) for class_index, mask in self._list_masks(self.get_pair(index))]
        return super().get_fingerprint(index) + repr((len(self.object_ids), masks))

    def set_pairs(
        self, pairs: list[Pair], unpaired: Sequence[str], split: str | None, unit: DepthUnit | None
    ) -> FileDataset:
        super().set_pairs(pairs, unpaired, split, unit)
        self.info.depth_unit = describe_unit(self.get_depth_unit(self.get_pair(0)))
        self.info.class_names = list(map(_get_class_name, self.object_ids)) or self.info.class_names
        if self.instances:
            # The background is last, so that labels and boxes have the same class indices.
            self.info.class_names = [*map(_get_class_name, self.object_ids), "background"]
            self.info.ignore_label = 255 if len(self.object_ids) < 255 else -1
            self.info.label_format = "visible masks"
        return self

    def _get_poses_path(self, pair: Pair) -> Path:
        return self.root / pair.recording / f"scene_gt{self.calibration[pair.id].camera_suffix}.json"

    def _read_poses(self, pair: Pair) -> tuple[Boxes, list[float] | None]:
        return read_poses(self._get_poses_path(pair), _get_image_id(pair), self.models)

    def read_frame(self, index: int) -> Frame:
        frame = super().read_frame(index)
        if self.models and self._get_poses_path(self.get_pair(index)).is_file():
            frame.boxes = self._read_poses(self.get_pair(index))[0]
        if self.has_labels(index):
            frame.labels = self._read_labels(self.get_pair(index), frame.size)
        return frame

    def get_annotations(self) -> Annotations:
        require(self.models, f"{self.root} has no models/models_info.json, which states the object sizes. Download it.")
        sizes: dict[str, tuple[int, int]] = {}
        frame_boxes = []
        for pair in map(self.get_pair, range(len(self))):
            directory = pair.colour.rpartition("/")[0]
            if directory not in sizes:
                _, height, width = decode_colour(self.root / pair.colour).shape
                sizes[directory] = (height, width)
            frame_boxes.append(FrameBoxes(sizes[directory], self.get_intrinsics(pair), *self._read_poses(pair)))
        return derive_annotations("BOP", list(map(_get_class_name, self.models)), frame_boxes)

    def get_depth_unit(self, pair: Pair) -> DepthUnit:
        return self.units.override or self.calibration[pair.id].units_per_metre

    def get_intrinsics(self, pair: Pair) -> Tensor:
        return torch.tensor(self.calibration[pair.id].intrinsics).view(3, 3)
