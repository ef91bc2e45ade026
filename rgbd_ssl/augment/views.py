"""Multi-view augmentation: several crops of each frame, with colour, depth and intrinsics aligned."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.augment import colour, depth
from rgbd_ssl.augment.colour import ColourSettings, augment_colour
from rgbd_ssl.augment.crops import Crop, apply_crop, sample_crop
from rgbd_ssl.augment.depth import DepthSettings, augment_depth
from rgbd_ssl.data.frame import Frame
from rgbd_ssl.devices.selection import get_chunk_size
from rgbd_ssl.errors import require
from rgbd_ssl.geometry.cameras import crop_intrinsics

METHOD_RANDOM_VALUE_COUNT = 4
RANDOM_VALUE_COUNT = colour.RANDOM_VALUE_COUNT + depth.RANDOM_VALUE_COUNT + METHOD_RANDOM_VALUE_COUNT
LOCAL_VIEW_INDEX = 2
CPU_CHUNK_PIXELS = 400_000
"""A CPU augments this many pixels at a time, so that they stay in its cache."""

Batch = dict[str, Any]
"""`Views` under "views" and, with local crops, "local"; a task may add further tensors."""


@dataclass(frozen=True)
class ViewSettings:
    """Crops and augmentation."""

    size: int = 0
    """The side of a square view, in pixels. 0 chooses one from the device and the encoder's stride."""
    area: tuple[float, float] = (0.15, 0.6)
    """The range of a random resized crop's area, as fractions of the frame's."""
    aspect: float = 4 / 3
    """A crop's maximum aspect ratio."""
    flip: float = 0.5
    """The probability of a horizontal flip."""
    local_count: int = 0
    """The number of additional small views, for multi-crop methods."""
    local_size: int = 0
    """The side of a local view, in pixels. 0 is 3/7 of size, as in DINO."""
    local_area: tuple[float, float] = (0.05, 0.15)
    """The range of a local crop's area, as fractions of the frame's."""
    colour: ColourSettings = field(default_factory=ColourSettings)
    depth: DepthSettings = field(default_factory=DepthSettings)

    def __post_init__(self) -> None:
        for name, (low, high) in (("area", self.area), ("local_area", self.local_area)):
            require(0 < low <= high <= 1, f"views.{name} must be [low, high] within (0, 1], got [{low}, {high}].")
        for name, size in (("size", self.size), ("local_size", self.local_size)):
            require(size == 0 or 8 <= size <= 2048, f"views.{name} must be 0 or between 8 and 2048 pixels, got {size}.")
        require(self.aspect >= 1, f"views.aspect must be 1 or more, got {self.aspect}.")
        require(self.local_count >= 0, f"views.local_count must be 0 or more, got {self.local_count}.")


class Views(NamedTuple):
    """N = views × frames rows: every frame's first view, then every frame's second, and so on."""

    rgb: Tensor  # (N, 3, S, S): uint8 from the workers, float in [0, 1] after `augment_batch`
    depth: Tensor  # (N, 1, S, S): metres, 0 where unmeasured
    intrinsics: Tensor  # (N, 3, 3): in the view's pixels
    window: Tensor  # (N, 4): top, bottom, left and right as fractions of the frame
    random_values: Tensor  # (N, K): uniform; `augment_batch` leaves METHOD_RANDOM_VALUE_COUNT for the method


class SampledCrops(NamedTuple):
    """The rows of a `Views`, before any pixel is read."""

    size: int
    crops: list[Crop]
    intrinsics: Tensor
    window: Tensor
    random_values: Tensor


class Augmentation(Protocol):
    def crop_views(self, frames: Sequence[Frame], generators: Sequence[np.random.Generator], /) -> Batch:
        """Runs in a data worker. All randomness in the views of `frames[i]` must come from `generators[i]`."""

    def augment_batch(self, batch: Batch) -> Batch:
        """Runs on the training device, and must be deterministic given `batch`."""


class MultiViewTransform:
    """`view_count` global views of each frame under "views", and `settings.local_count` local ones under "local"."""

    def __init__(self, settings: ViewSettings, view_count: int) -> None:
        self.settings = settings
        self.view_count = view_count
        self.groups = {"views": (view_count, settings.size, settings.area)}
        if settings.local_count:
            self.groups["local"] = (settings.local_count, settings.local_size, settings.local_area)

    def sample_crops(
        self, frames: Sequence[Frame], generators: Sequence[np.random.Generator]
    ) -> dict[str, SampledCrops]:
        """Every random choice for each group of views. It reads no pixel."""
        groups = {}
        for name, (view_count, size, area_range) in self.groups.items():
            rows = list(zip(frames, generators, strict=True)) * view_count
            random_values = np.empty((len(rows), RANDOM_VALUE_COUNT), np.float32)
            crops = []
            intrinsics = []
            windows = []
            for row, (frame, generator) in enumerate(rows):
                crop = sample_crop(generator, frame.size, area_range, self.settings.aspect, self.settings.flip)
                generator.random(dtype=np.float32, out=random_values[row])
                crops.append(crop)
                intrinsics.append(crop_intrinsics(frame.resolve_intrinsics(), crop[:4], (size, size), crop.flip))
                windows.append(crop.get_window(frame.size))
            values = torch.stack(intrinsics), torch.tensor(windows), torch.from_numpy(random_values)
            groups[name] = SampledCrops(size, crops, *values)
        return groups

    def crop_views(self, frames: Sequence[Frame], generators: Sequence[np.random.Generator]) -> Batch:
        batch = {}
        for name, (size, crops, *values) in self.sample_crops(frames, generators).items():
            rgb = np.empty((len(crops), 3, size, size), np.uint8)
            depth_m = np.empty((len(crops), 1, size, size), np.float32)
            for row, crop in enumerate(crops):
                apply_crop(frames[row % len(frames)], crop, rgb[row], depth_m[row])
            batch[name] = Views(torch.from_numpy(rgb), torch.from_numpy(depth_m), *values)
        return batch

    def augment_batch(self, batch: Batch) -> Batch:
        return batch | {name: self._augment_group(batch[name], name) for name in self.groups}

    def _augment_group(self, views: Views, name: str) -> Views:
        view_indices = [LOCAL_VIEW_INDEX] if name == "local" else [index % 2 for index in range(self.view_count)]
        return augment_views(views, self.settings.colour, self.settings.depth, view_indices)


def augment_views(
    views: Views,
    colour_settings: ColourSettings | None,
    depth_settings: DepthSettings,
    view_indices: Sequence[int] = (0,),
) -> Views:
    """Colour and depth augmentation. The rows form one equal block for each of `augment_colour`'s `view_indices`."""
    colour_values, depth_values, remaining_values = views.random_values.tensor_split(
        [colour.RANDOM_VALUE_COUNT, colour.RANDOM_VALUE_COUNT + depth.RANDOM_VALUE_COUNT], dim=1
    )
    views = views._replace(
        depth=augment_depth(views.depth, depth_values, depth_settings), random_values=remaining_values
    )
    if colour_settings is None:
        return views
    rgb = torch.empty_like(views.rgb, dtype=torch.float32)
    block_size = len(rgb) // len(view_indices)
    chunk_size = get_chunk_size(rgb.device, max(1, CPU_CHUNK_PIXELS // views.rgb[0, 0].numel()), len(rgb))
    for block_start, view_index in zip(range(0, len(rgb), block_size), view_indices, strict=True):
        block_end = block_start + block_size
        for chunk_start in range(block_start, block_end, chunk_size):
            rows = slice(chunk_start, min(chunk_start + chunk_size, block_end))
            rgb[rows] = augment_colour(views.rgb[rows], colour_values[rows], colour_settings, view_index)
    return views._replace(rgb=rgb)


def collate_views(frames: Sequence[Frame], random_values: Sequence[np.ndarray], size: Sequence[int] = ()) -> Views:
    """One uncropped view of each frame, zero-padded at the bottom and right to `size` or to the largest frame."""
    size = size or np.max([frame.size for frame in frames], axis=0).tolist()
    rgb = torch.zeros(len(frames), 3, *size, dtype=torch.uint8)
    depth_m = torch.zeros(len(frames), 1, *size)
    for row, frame in enumerate(frames):
        height, width = frame.size
        rgb[row, :, :height, :width] = frame.rgb
        depth_m[row, :, :height, :width] = frame.depth
    intrinsics = torch.stack([frame.resolve_intrinsics() for frame in frames])
    windows = torch.tensor([[0, size[0] / frame.size[0], 0, size[1] / frame.size[1]] for frame in frames])
    return Views(rgb, depth_m, intrinsics, windows, torch.from_numpy(np.stack(random_values)))
