"""One RGB-D frame, and the interface that every dataset shares."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from torch import Tensor

from rgbd_ssl.data.annotations import Annotations
from rgbd_ssl.errors import InputError, UnreadableFileError
from rgbd_ssl.geometry.boxes import Boxes
from rgbd_ssl.geometry.cameras import create_centred_intrinsics, crop_intrinsics
from rgbd_ssl.geometry.resize import resize_colour, resize_nearest

DepthKind = Literal["metric", "estimated", "relative"]
UnitSource = Literal["stated", "specified", "verified", "assumed"]
"""A depth unit is stated by a file or layout, specified by the caller, verified against 3D boxes, or assumed."""


@dataclass
class Frame:
    id: str
    rgb: Tensor
    """(3, H, W), uint8."""
    depth: Tensor
    """(1, H, W), float32 metres along the optical axis, 0 where unmeasured."""
    recording: str = ""
    """Frames with the same value come from one video or scene."""
    intrinsics: Tensor | None = None
    """(3, 3), pixels."""
    labels: Tensor | None = None
    """(H, W), integer class indices."""
    boxes: Boxes | None = None
    depth_kind: DepthKind = "metric"

    @property
    def size(self) -> tuple[int, int]:
        return self.rgb.shape[1], self.rgb.shape[2]

    def resolve_intrinsics(self) -> Tensor:
        """The intrinsics, or those of a typical depth camera when they are unknown."""
        return create_centred_intrinsics(*self.size) if self.intrinsics is None else self.intrinsics

    def resize_frame(self, size: tuple[int, int]) -> "Frame":
        if size == self.size:
            return self
        full_window = (0, 0, *self.size)
        return replace(
            self,
            rgb=resize_colour(self.rgb, size),
            depth=resize_nearest(self.depth, size),
            intrinsics=None if self.intrinsics is None else crop_intrinsics(self.intrinsics, full_window, size),
            labels=None if self.labels is None else resize_nearest(self.labels, size),
        )

    def crop_frame(self, top: int, left: int, height: int, width: int) -> "Frame":
        window = ..., slice(top, top + height), slice(left, left + width)
        return replace(
            self,
            rgb=self.rgb[window],
            depth=self.depth[window],
            intrinsics=crop_intrinsics(self.resolve_intrinsics(), (top, left, height, width), (height, width)),
            labels=None if self.labels is None else self.labels[window],
        )

    def flip_horizontally(self) -> "Frame":
        return replace(
            self,
            rgb=self.rgb.flip(2),
            depth=self.depth.flip(2),
            intrinsics=crop_intrinsics(self.resolve_intrinsics(), (0, 0, *self.size), self.size, flip=True),
            labels=None if self.labels is None else self.labels.flip(1),
            boxes=self.boxes.flip_horizontally() if self.boxes else self.boxes,
        )

    def downscale_frame(self, short_side: int) -> "Frame":
        """The frame with its shorter side at most `short_side`."""
        scale_factor = min(1.0, short_side / min(self.size))
        return self.resize_frame((round(self.size[0] * scale_factor), round(self.size[1] * scale_factor)))


@dataclass
class DatasetInfo:
    source: str
    """The dataset's path or identifier and its split, for messages and as the cache key."""
    layout: str
    depth_unit: str = "m"
    depth_kind: DepthKind = "metric"
    class_names: list[str] = field(default_factory=list)
    ignore_label: int = 255
    unpaired: list[str] = field(default_factory=list)
    class_colours: dict[int, int] = field(default_factory=dict)
    """The class index of each colour code, if the label files are colour-coded."""
    unit_source: UnitSource = "stated"
    unused_files: dict[str, int] = field(default_factory=dict)
    """Counts by file type of the files below the dataset that no frame uses."""
    label_format: str = ""
    """The labelling tool's format, if the labels come from an export."""
    box_class_names: list[str] = field(default_factory=list)
    """The names that `boxes.classes` index, if they are not `class_names`."""
    notes: list[str] = field(default_factory=list)
    """Sentences on dropped frames and truncated files. The reader logs them once."""


class FrameDataset(ABC):
    """An indexable dataset. A slice or a list of indices gives a subset."""

    info: DatasetInfo

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read_frame(self, index: int) -> Frame:
        """Decode one frame, or raise `UnreadableFileError`."""

    @abstractmethod
    def get_frame_id(self, index: int) -> str: ...

    def get_recording(self, index: int) -> str:
        return ""

    def get_timestamp(self, index: int) -> float | None:
        """The capture time in seconds, if a recording states it."""
        return None

    @abstractmethod
    def get_fingerprint(self, index: int) -> str:
        """A string that changes whenever the decoded frame would."""

    def has_labels(self, index: int) -> bool | None:
        """Whether the frame has labels, or None if only decoding it would show."""
        return None

    def is_annotated(self, index: int) -> bool:
        """False if nobody has drawn the frame's 3D boxes, so that it is no negative example."""
        return True

    def has_boxes(self) -> bool:
        return next(self.select_annotated().iter_readable()).boxes is not None

    def select_annotated(self) -> "FrameDataset":
        """The frames for which `is_annotated` holds, or all frames if it holds for none."""
        indices = [index for index in range(len(self)) if self.is_annotated(index)]
        return Subset(self, indices) if 0 < len(indices) < len(self) else self

    def select_labelled(self) -> "FrameDataset":
        """The frames that may have labels, without decoding any, or all frames if none has."""
        indices = [index for index in range(len(self)) if self.has_labels(index) is not False]
        return Subset(self, indices) if 0 < len(indices) < len(self) else self

    def get_annotations(self) -> Annotations:
        """Every frame's 3D boxes, in the frames' order."""
        raise InputError(
            f"{self.info.source} has no 3D boxes. Pass a boxes.json, Omni3D JSON or a BOP directory, or add label "
            "files from labelCloud or SUSTechPOINTS that are named after the frames."
        )

    def __getitem__(self, index: Any) -> Any:
        indices = range(len(self))
        if isinstance(index, slice):
            return Subset(self, indices[index])
        if np.ndim(index):
            return Subset(self, index)
        return self.read_frame(indices[index])

    def __iter__(self) -> Iterator[Frame]:
        return map(self.read_frame, range(len(self)))

    def __repr__(self) -> str:
        return f"<{len(self)} frames from {self.info.source}>"

    def subsample_frames(self, count: int) -> "FrameDataset":
        """At most `count` frames, evenly spaced."""
        return Subset(self, np.linspace(0, len(self) - 1, min(count, len(self))).round())

    def iter_readable(self) -> Iterator[Frame]:
        """The frames that decode. Raises the first error if none does."""
        errors = []
        for index in range(len(self)):
            try:
                yield self.read_frame(index)
            except UnreadableFileError as error:
                errors.append(str(error))
        if errors and len(errors) == len(self):
            raise InputError(errors[0])

    def hash_frame_ids(self) -> str:
        """A digest of the frames' ids in order, independent of the dataset's location."""
        ids = "\n".join(map(self.get_frame_id, range(len(self))))
        return hashlib.sha256(ids.encode(errors="surrogateescape")).hexdigest()[:16]


class Subset(FrameDataset):
    def __init__(self, frames: FrameDataset, indices: Sequence[int] | np.ndarray) -> None:
        self.frames = frames
        self.indices = np.asarray(indices, dtype=np.int64)
        self.info = frames.info

    def __len__(self) -> int:
        return len(self.indices)

    def read_frame(self, index: int) -> Frame:
        return self.frames.read_frame(int(self.indices[index]))

    def get_frame_id(self, index: int) -> str:
        return self.frames.get_frame_id(int(self.indices[index]))

    def get_recording(self, index: int) -> str:
        return self.frames.get_recording(int(self.indices[index]))

    def get_timestamp(self, index: int) -> float | None:
        return self.frames.get_timestamp(int(self.indices[index]))

    def get_fingerprint(self, index: int) -> str:
        return self.frames.get_fingerprint(int(self.indices[index]))

    def has_labels(self, index: int) -> bool | None:
        return self.frames.has_labels(int(self.indices[index]))

    def is_annotated(self, index: int) -> bool:
        return self.frames.is_annotated(int(self.indices[index]))

    def get_annotations(self) -> Annotations:
        return self.frames.get_annotations().select_images(self.indices)
