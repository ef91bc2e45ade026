"""A dataset's 3D boxes as two tables, with Omni3D's ignore rules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.geometry.boxes import Boxes, project_bounds

NO_CATEGORY = -1
IMAGE_DTYPE = np.dtype([("id", "i8"), ("dataset", "i8"), ("size", "i8", 2), ("intrinsics", "f8", (3, 3))])
"""`dataset` indexes `Annotations.datasets`; `size` is height, width."""
OBJECT_DTYPE = np.dtype([
    ("image", "i8"), ("category", "i8"),
    ("centre", "f8", 3), ("size", "f8", 3), ("rotation", "f8", (3, 3)), ("corners", "f8", (8, 3)),
    ("bounds", "f8", 4), ("truncation", "f8"), ("visibility", "f8"), ("unreliable", "?"),
])  # fmt: skip
"""`image` is a row of the image table. 3D fields are metres in the camera frame; `bounds` is left, top, right, bottom
in pixels. `truncation` and `visibility` are fractions, negative if unknown."""


class IgnoreRules(NamedTuple):
    """A box is ignored at or beyond any of these thresholds. Heights are fractions of the image height."""

    truncation: float
    visibility: float
    min_height: float
    max_height: float = 1.5


TRAINING_IGNORE_RULES = IgnoreRules(0.75, 0.25, 0.05)
EVALUATION_IGNORE_RULES = IgnoreRules(0.33333333, 0.33333333, 0.0625)


class AnnotatedDataset(NamedTuple):
    name: str
    categories: dict[int, str]


@dataclass
class Annotations:
    datasets: list[AnnotatedDataset]
    images: np.ndarray
    objects: np.ndarray
    """Sorted by image."""

    def __post_init__(self) -> None:
        self.starts = self.objects["image"].searchsorted(np.arange(len(self.images) + 1))
        self.categories = dict(sorted(item for dataset in self.datasets for item in dataset.categories.items()))
        """Names by category id. A class index is an index into this dictionary's keys."""

    def get_object_rows(self, image_index: int) -> slice:
        return slice(self.starts[image_index], self.starts[image_index + 1])

    def select_images(self, image_indices: np.ndarray) -> "Annotations":
        counts = np.diff(self.starts)[image_indices]
        objects = self.objects[concatenate_ranges(self.starts[image_indices], counts)]
        objects["image"] = np.arange(len(image_indices)).repeat(counts)
        return replace(self, images=self.images[image_indices], objects=objects)

    def find_ignored(self, rules: IgnoreRules) -> np.ndarray:
        """(N,) bool: whether each object is ignored."""
        objects = self.objects
        height = objects["bounds"][:, 3] - objects["bounds"][:, 1]
        image_height = self.images["size"][objects["image"], 0]
        return (
            objects["unreliable"]
            | (objects["category"] == NO_CATEGORY)
            | (objects["truncation"] >= rules.truncation)
            | ((objects["visibility"] >= 0) & (objects["visibility"] <= rules.visibility))
            | (height <= rules.min_height * image_height)
            | (height >= rules.max_height * image_height)
        )

    def get_usable_boxes(self, image_index: int) -> Boxes:
        """The image's boxes that are reliable and have a category."""
        rows = self.get_object_rows(image_index)
        objects = self.objects[rows]
        return self.get_boxes(rows)[torch.from_numpy(~objects["unreliable"] & (objects["category"] != NO_CATEGORY))]

    def get_boxes(self, rows: slice | np.ndarray) -> Boxes:
        objects = self.objects[rows]
        centres, sizes, rotations = (
            torch.from_numpy(objects[name].astype(np.float32)) for name in ("centre", "size", "rotation")
        )
        classes = np.searchsorted(list(self.categories), objects["category"])
        return Boxes(centres, sizes, rotations, torch.from_numpy(classes))


def concatenate_ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The concatenation of `range(start, start + count)` for each pair of `starts` and `counts`."""
    return (starts - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())


class FrameBoxes(NamedTuple):
    """The per-frame input of `derive_annotations`. `size` is height, width."""

    size: tuple[int, int]
    intrinsics: Tensor
    boxes: Boxes
    visibility: Sequence[float] | None = None


def derive_annotations(name: str, class_names: Sequence[str], frames: Sequence[FrameBoxes]) -> Annotations:
    """An image's id is its index, and a category's id is its class index. Boxes outside the image are dropped."""
    images = np.array([(row, 0, frame.size, frame.intrinsics.numpy()) for row, frame in enumerate(frames)], IMAGE_DTYPE)
    objects = np.zeros(sum(len(frame.boxes) for frame in frames), OBJECT_DTYPE)
    objects["image"] = np.arange(len(frames)).repeat([len(frame.boxes) for frame in frames])
    for column, field in (("category", "classes"), ("centre", "centres"), ("size", "sizes"), ("rotation", "rotations")):
        objects[column] = torch.cat([getattr(frame.boxes, field) for frame in frames]).numpy()
    objects["visibility"] = [fraction for frame in frames for fraction in frame.visibility or [-1] * len(frame.boxes)]

    centres, sizes, rotations = (torch.from_numpy(objects[name].copy()) for name in ("centre", "size", "rotation"))
    corners = Boxes(centres, sizes, rotations, torch.empty(0)).corners()
    object_images = images[objects["image"]]
    projected_bounds = project_bounds(corners, torch.from_numpy(object_images["intrinsics"].copy())).numpy()
    objects["corners"] = corners.numpy()
    objects["bounds"] = projected_bounds.clip(0, np.tile(object_images["size"][:, ::-1] - 1, 2))
    objects["unreliable"] = (objects["corners"][..., 2] <= 0).any(1)
    clipped_areas = _compute_areas(objects["bounds"])
    objects["truncation"] = 1 - clipped_areas / _compute_areas(projected_bounds).clip(1e-12)
    return Annotations([AnnotatedDataset(name, dict(enumerate(class_names)))], images, objects[clipped_areas > 0])


def _compute_areas(bounds: np.ndarray) -> np.ndarray:
    """(N,) areas of (N, 4) left, top, right, bottom."""
    return (bounds[:, 2:] - bounds[:, :2]).clip(0).prod(1)
