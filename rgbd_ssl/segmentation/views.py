"""Data augmentation for segmentation: random crops with labels, corruptions and modality dropout."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.augment import Batch, ColourSettings, DepthSettings, corruptions
from rgbd_ssl.augment.corruptions import CorruptionSettings, apply_corruptions, corrupt_background, misregister_depth
from rgbd_ssl.augment.occlusion import occlude_view
from rgbd_ssl.augment.views import METHOD_RANDOM_VALUE_COUNT, RANDOM_VALUE_COUNT, augment_views, collate_views
from rgbd_ssl.config.fields import SQUARE
from rgbd_ssl.data import Frame, FrameDataset
from rgbd_ssl.data.classes import IGNORED, Classes
from rgbd_ssl.encoders import DropoutMix
from rgbd_ssl.errors import UnreadableFileError, require
from rgbd_ssl.segmentation.class_sampling import ClassSampler

PIXEL_OFFSET_RANGE = (0.2, 0.8)
"""The position of a sampled class's pixel in its crop, as a fraction of each side."""


@dataclass(frozen=True)
class SegmentationViewSettings:
    """Crops and augmentation."""

    size: tuple[int, int] = field(default=(0, 0), metadata=SQUARE)
    """Crop height and width in pixels. By default both are 8/15 of segmenter.side."""
    zoom: tuple[float, float] = (0.56, 1.04)
    """Scale jitter: the log-uniform range of the short side before cropping, as factors of segmenter.side. The
    default mostly downscales, so that a small crop still has context."""
    flip: float = 0.5
    """Probability of a horizontal flip."""
    class_sampling: float | None = None
    """The fraction of crops that are placed on a uniformly sampled class, in any frame that contains it. By default
    0.5 in self-training, and otherwise 0."""
    colour: ColourSettings = field(default_factory=lambda: ColourSettings(saturation=0.5, hue=0.05))
    depth: DepthSettings = field(default_factory=lambda: DepthSettings(holes=0.15, scale=0.25))
    hazards: CorruptionSettings = field(default_factory=CorruptionSettings)

    def __post_init__(self) -> None:
        require(
            0.1 <= self.zoom[0] <= self.zoom[1] <= 4,
            f"views.zoom must be [low, high] with 0.1 <= low <= high <= 4, got {list(self.zoom)}.",
        )
        require(
            all(length == 0 or 16 <= length <= 4096 for length in self.size),
            f"views.size must be 0 or in [16, 4096] pixels, got {list(self.size)}.",
        )
        require(0 <= self.flip <= 1, f"views.flip must be in [0, 1], got {self.flip}.")
        require(
            0 <= (self.class_sampling or 0) <= 1, f"views.class_sampling must be in [0, 1], got {self.class_sampling}."
        )


class SegmentationViews:
    """Builds batches of "views", (B, H, W) "labels", the (B, 2) modality dropout mask "keep" and (B,) "is_registered".

    Occluders and replacement backgrounds are sampled from `frames`.
    """

    def __init__(
        self,
        settings: SegmentationViewSettings,
        dropout: DropoutMix,
        short_side: int,
        classes: Classes,
        frames: FrameDataset,
    ) -> None:
        self.settings = settings
        self.dropout = dropout
        self.short_side = short_side
        self.classes = classes
        self.frames = frames
        self.class_sampler = ClassSampler(frames, classes) if settings.class_sampling else None

    def crop_views(self, frames: Sequence[Frame], generators: Sequence[np.random.Generator]) -> Batch:
        samples = [self._sample_view(frame, generator) for frame, generator in zip(frames, generators, strict=True)]
        views, random_values, keep_masks, is_registered = zip(*samples, strict=True)
        labels = torch.stack([view.labels for view in views if view.labels is not None])
        return {
            "views": collate_views(views, random_values),
            "labels": labels,
            "keep": torch.cat(keep_masks),
            "is_registered": torch.tensor(is_registered),
        }

    def augment_batch(self, batch: Batch) -> Batch:
        views = augment_views(batch["views"], self.settings.colour, self.settings.depth)
        return batch | {"views": apply_corruptions(views, self.settings.hazards)}

    def _sample_view(self, frame: Frame, generator: np.random.Generator) -> tuple[Frame, np.ndarray, Tensor, bool]:
        """A crop, the random values for `augment_batch`, the (1, 2) dropout mask, and whether depth is registered."""
        pixel = None
        if self.class_sampler and generator.random() < (self.settings.class_sampling or 0):
            with suppress(UnreadableFileError):
                frame, pixel = self.class_sampler.sample_pixel(generator) or (frame, None)
        view = self._sample_crop(frame, generator, pixel)
        probabilities = self.settings.hazards
        replaces_background = generator.random() < probabilities.background
        if replaces_background:
            with suppress(UnreadableFileError):
                view = corrupt_background(view, partial(self._sample_other_view, generator), generator, probabilities)
        if probabilities.occlusion and generator.random() < probabilities.occlusion:
            with suppress(UnreadableFileError):
                view = occlude_view(view, self._sample_other_view(generator), generator)
        random_values = generator.random(RANDOM_VALUE_COUNT + corruptions.RANDOM_VALUE_COUNT, np.float32)
        dropout_index = RANDOM_VALUE_COUNT - METHOD_RANDOM_VALUE_COUNT
        keep = self.dropout.sample_keep_mask(torch.from_numpy(random_values)[dropout_index, None])
        # Depth is misregistered only if intact colour still determines the labels.
        if keep.all() and not replaces_background and generator.random() < probabilities.misregistration:
            return misregister_depth(view, generator), random_values, keep, False
        return view, random_values, keep, True

    def _sample_other_view(self, generator: np.random.Generator) -> Frame:
        frame = self.frames.read_frame(int(generator.integers(len(self.frames))))
        return self._sample_crop(frame, generator)

    def _sample_crop(self, frame: Frame, generator: np.random.Generator, pixel: tuple[int, int] | None = None) -> Frame:
        """Scale, crop, flip and pad to `settings.size`. The crop contains the (row, column) `pixel`, if given.

        Cropping precedes resizing, which then has fewer pixels.
        """
        low, high = self.settings.zoom
        scale_factor = self.short_side / min(frame.size) * low * (high / low) ** generator.random()
        crop_size = self.settings.size
        height, width = (
            max(1, min(crop_length, round(frame_length * scale_factor)))
            for crop_length, frame_length in zip(crop_size, frame.size, strict=True)
        )
        source_size = [
            max(1, min(frame_length, round(length / scale_factor)))
            for length, frame_length in zip((height, width), frame.size, strict=True)
        ]
        top, left = (
            int(generator.integers(frame_length - source_length + 1))
            for frame_length, source_length in zip(frame.size, source_size, strict=True)
        )
        if pixel:
            offsets = (generator.uniform(*PIXEL_OFFSET_RANGE, 2) * source_size).astype(int)
            top, left = np.clip(pixel - offsets, 0, np.subtract(frame.size, source_size)).tolist()
        view = frame.crop_frame(top, left, *source_size).resize_frame((height, width))
        if generator.random() < self.settings.flip:
            view = view.flip_horizontally()
        padding = (0, crop_size[1] - width, 0, crop_size[0] - height)
        labels = F.pad(self.classes.encode_labels(view), padding, value=IGNORED)
        return replace(view, rgb=F.pad(view.rgb, padding), depth=F.pad(view.depth, padding), labels=labels)
