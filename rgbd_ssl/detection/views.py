"""Training views of uncropped frames, with their boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from rgbd_ssl.augment import Batch, ColourSettings, DepthSettings
from rgbd_ssl.augment.views import RANDOM_VALUE_COUNT, augment_views, collate_views
from rgbd_ssl.data import Frame, FrameDataset
from rgbd_ssl.data.annotations import TRAINING_IGNORE_RULES, Annotations
from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.cube.regions import Targets
from rgbd_ssl.detection.points.head import PaddedTargets
from rgbd_ssl.errors import require


@dataclass(frozen=True)
class DetectionViewSettings:
    """Scaling, flipping and augmentation."""

    zoom: tuple[float, float] = (0.9, 1.0)
    """Scale jitter: the range of a view's short side, as factors on detector.side."""
    flip: float = 0.5
    """The probability of a horizontal flip."""
    colour: ColourSettings = field(default_factory=ColourSettings)
    """Colour augmentation."""
    depth: DepthSettings = field(default_factory=lambda: DepthSettings(holes=0.25, scale=0))
    """Depth augmentation. Its scale must be 0, since the boxes are metric."""
    repeat_below: float = 0.1
    """Repeat-factor sampling threshold: images with a class in less than this fraction of images are oversampled."""
    empty_frames: bool = True
    """Train on frames without a usable box too, as background."""
    variants: int | None = None
    """Each frame has this many fixed views, whose features a frozen encoder computes once; 0 samples a new view every
    time. By default 8 for the point head on a CPU, if the run is longer than that many epochs."""

    def __post_init__(self) -> None:
        require(
            0 < self.zoom[0] <= self.zoom[1] <= 4,
            f"views.zoom must be [low, high] with 0 < low ≤ high ≤ 4, got {list(self.zoom)}.",
        )
        require(
            not self.depth.scale,
            f"views.depth.scale must be 0, got {self.depth.scale}: scaled depth would not match the 3D boxes.",
        )
        require((self.variants or 0) >= 0, f"views.variants must be 0 or more, got {self.variants}.")
        require(0 <= self.flip <= 1, f"views.flip must be in [0, 1], got {self.flip}.")
        require(0 <= self.repeat_below <= 1, f"views.repeat_below must be in [0, 1], got {self.repeat_below}.")


class DetectionViews:
    """Resizes and flips frames together with their boxes. `annotations` is in the order of `frames`."""

    def __init__(
        self,
        settings: DetectionViewSettings,
        config: DetectorConfig,
        frames: FrameDataset,
        annotations: Annotations,
        seed: int = 0,
    ) -> None:
        self.seed = seed
        self.settings = settings
        self.config = config
        self.annotations = annotations
        self.image_indices = {frames.get_frame_id(index): index for index in range(len(frames))}
        self.is_ignored = annotations.find_ignored(TRAINING_IGNORE_RULES)
        self.max_object_count = max(1, int(np.diff(annotations.starts).max()))
        image_sizes = np.unique(annotations.images["size"], axis=0).tolist()
        self.max_size = np.max([config.get_input_size(size, settings.zoom[1]) for size in image_sizes], axis=0).tolist()

    def crop_views(self, frames: Sequence[Frame], generators: Sequence[np.random.Generator]) -> Batch:
        """The padded "views", their "sizes" before padding, and their "targets"; with variants also "variants".

        For the point head, every batch has the same shapes, and holds only tensors.
        """
        batch: Batch = {}
        flips = None
        if self.settings.variants:
            keys = [
                (self.image_indices[frame.id], int(generator.integers(self.settings.variants)))
                for frame, generator in zip(frames, generators, strict=True)
            ]
            batch["variants"] = keys
            generators = [np.random.default_rng([self.seed, 5, *key]) for key in keys]
            # Stratified, so that each frame is seen both ways.
            flips = [(variant + 0.5) / self.settings.variants < self.settings.flip for _, variant in keys]
        views = []
        targets = []
        for index, (frame, generator) in enumerate(zip(frames, generators, strict=True)):
            scale_factor = generator.uniform(*self.settings.zoom)
            flip = flips[index] if flips else generator.random() < self.settings.flip
            view, view_targets = self._transform_frame(frame, scale_factor, flip)
            views.append(view)
            targets.append(view_targets)
        random_values = [generator.random(RANDOM_VALUE_COUNT, np.float32) for generator in generators]
        sizes = [view.size for view in views]
        if self.config.head == "cube":
            return batch | {"views": collate_views(views, random_values), "sizes": sizes, "targets": targets}
        return batch | {
            "views": collate_views(views, random_values, self.max_size),
            "sizes": torch.tensor(sizes),
            "targets": _pad_targets(targets, self.max_object_count),
        }

    def _transform_frame(self, frame: Frame, scale_factor: float, flip: bool) -> tuple[Frame, Targets]:
        image_index = self.image_indices[frame.id]
        height, width = self.annotations.images["size"][image_index].tolist()
        view = frame.resize_frame(self.config.get_input_size((height, width), scale_factor))
        rows = self.annotations.get_object_rows(image_index)
        boxes = self.annotations.get_boxes(rows)
        # Annotations have pixel centres at integer coordinates, and the detector at half-integer ones.
        bounds = self.annotations.objects["bounds"][rows] + 0.5
        bounds = bounds * ((view.size[1] / width, view.size[0] / height) * 2)
        if flip:
            view = view.flip_horizontally()
            boxes = boxes.flip_horizontally()
            bounds = bounds[:, [2, 1, 0, 3]] * (-1, 1, -1, 1) + (view.size[1], 0) * 2
        clipped = torch.from_numpy(bounds.clip(0, view.size[::-1] * 2)).float()
        is_ignored = torch.from_numpy(self.is_ignored[rows]) | (clipped[:, 2:] <= clipped[:, :2]).any(1)
        return view, Targets(clipped[~is_ignored], **vars(boxes[~is_ignored]), ignored=clipped[is_ignored])

    def augment_batch(self, batch: Batch) -> Batch:
        """With the "features" of fixed variants, colour is left as it is."""
        colour = None if "features" in batch else self.settings.colour
        return batch | {"views": augment_views(batch["views"], colour, self.settings.depth)}


def _pad_targets(targets: Sequence[Targets], count: int) -> PaddedTargets:
    shape = (len(targets), count)
    rotations = torch.eye(3).repeat(*shape, 1, 1)
    padded = PaddedTargets(
        torch.ones(*shape, 3), torch.ones(*shape, 3), rotations, torch.full(shape, -1), torch.zeros(*shape, 4)
    )
    for row, view_targets in enumerate(targets):
        for name, tensor in padded._asdict().items():
            values = getattr(view_targets, name)
            tensor[row, : len(values)] = values
    return padded


def sample_repeated_images(
    annotations: Annotations, threshold: float, seed: int, empty_frames: bool = False
) -> np.ndarray:
    """One epoch's image indices by repeat-factor sampling (Gupta et al., 2019).

    An image without a usable box appears once with `empty_frames`, and otherwise never.
    """
    objects = annotations.objects[~annotations.find_ignored(TRAINING_IGNORE_RULES)]
    image_indices, categories = np.unique(np.stack([objects["image"], objects["category"]]), axis=1)
    _, category_indices, image_counts = np.unique(categories, return_inverse=True, return_counts=True)
    category_factors = np.sqrt(threshold * len(set(image_indices)) / image_counts).clip(1)
    image_factors = np.full(len(annotations.images), float(empty_frames))
    np.maximum.at(image_factors, image_indices, category_factors[category_indices])
    # Stochastic rounding.
    repeat_counts = (image_factors + np.random.default_rng([seed, 4]).random(len(image_factors))).astype(int)
    return np.arange(len(image_factors)).repeat(repeat_counts)
