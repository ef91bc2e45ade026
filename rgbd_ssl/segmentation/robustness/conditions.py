"""Colour and depth corruptions: those of Benschop (2024), and depth sensor noise, holes and misregistration."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.v2 import functional as transforms

from rgbd_ssl.augment.depth import add_depth_holes, add_noise, compress_range, compute_depth_range
from rgbd_ssl.data.frame import Frame
from rgbd_ssl.scenes.sets import BASE_SET, SCENE_SETS
from rgbd_ssl.segmentation.robustness.samples import CLEAN, Condition, Sample

Corruption = Callable[[Frame, Any, Tensor], Tensor]
"""Maps a frame, a level and (1, 2) uniform random values to the frame's corrupted colour or depth."""
COLOUR_FACTORS = (0.001, 0.2, 0.4, 0.6, 0.8, 1.2, 1.4, 1.6, 1.8, 2.0)
HUE_SHIFTS = (-0.5, -0.4, -0.3, -0.2, -0.1, 0.1, 0.2, 0.3, 0.4, 0.5)
RANGES_AND_OFFSETS = {
    "r 1/3, o 1/3": (1 / 3, 1 / 3),
    "r 1/3, o 2/3": (1 / 3, 2 / 3),
    "r 0.2, o 0.5": (0.2, 0.5),
    "r 0.2, o 0.8": (0.2, 0.8),
}
SCENE_SWEEPS: dict[str, tuple[str, bool, float | str]] = {
    "light angle": ("colour", False, 0),
    "light intensity": ("colour", True, 1),
    "light colour": ("colour", False, "white"),
    "distance": ("depth", True, BASE_SET),
    "background": ("colour", True, "white"),
    "object scale": ("both", True, 1),
    "rotation": ("both", False, 0),
    "viewpoint": ("both", False, 0),
    "occluders": ("both", True, 0),
}
"""The `modality`, `is_augmented` and `neutral_level` of each sweep's conditions."""


def shift_depth(depth: Tensor, fraction: float) -> Tensor:
    """Translate (..., H, W) `depth` to the right by `fraction` of its width, padding with holes."""
    pixel_count = max(1, round(fraction * depth.shape[-1]))
    return F.pad(depth, (pixel_count, -pixel_count))


def cover_depth(depth: Tensor, fraction: float) -> Tensor:
    """The left `fraction` of (..., H, W) `depth` is a plane at half its minimum, which colour does not show."""
    is_covered = (torch.arange(depth.shape[-1]) < fraction * depth.shape[-1]) & (depth > 0)
    return torch.where(is_covered, compute_depth_range(depth)[0] / 2, depth)


def blur_horizontally(rgb: Tensor, fraction: float) -> Tensor:
    """A centred box filter on (3, H, W) uint8 `rgb`, about `fraction` of its width long."""
    radius = max(1, round(fraction * rgb.shape[-1] / 2))
    return F.avg_pool1d(rgb.float(), 2 * radius + 1, 1, radius, count_include_pad=False).round().byte()


def convert_grey_to_depth(frame: Frame) -> Tensor:
    """(1, H, W) metres: the grey image, mapped linearly onto the frame's depth range."""
    near, far = compute_depth_range(frame.depth)
    return near + (far - near) * transforms.rgb_to_grayscale(frame.rgb) / 255


def _create_sweep(
    name: str,
    modality: str,
    corrupt: Corruption,
    levels: Iterable[float | str],
    neutral_level: float | str = CLEAN,
    is_augmented: bool = True,
) -> list[Condition]:
    field_name = "rgb" if modality == "colour" else "depth"

    def apply_level(level: float | str, samples: Sequence[Sample]) -> Iterator[Sample]:
        for sample in samples:
            random_values = torch.rand(1, 2, generator=torch.Generator().manual_seed(sample.frame_index))
            changes: dict[str, Any] = {field_name: corrupt(sample.frame, level, random_values)}
            yield sample._replace(frame=replace(sample.frame, **changes))

    return [
        Condition(name, level, modality, is_augmented, partial(apply_level, level), neutral_level) for level in levels
    ]


def create_frame_conditions() -> list[Condition]:
    """The conditions that apply to any dataset, starting with the clean one."""
    missing_conditions = [
        *_create_sweep("missing", "colour", lambda frame, *_: torch.zeros_like(frame.rgb), ["colour"]),
        *_create_sweep("missing", "depth", lambda frame, *_: torch.zeros_like(frame.depth), ["depth"]),
    ]
    return [
        Condition(CLEAN, CLEAN, "both", is_augmented=True, apply=iter),
        *(condition._replace(removes_modality=True) for condition in missing_conditions),
        *_create_colour_conditions(),
        *_create_depth_conditions(),
    ]


def _create_colour_conditions() -> list[Condition]:
    return [
        *_create_sweep(
            "saturation",
            "colour",
            lambda frame, factor, _: transforms.adjust_saturation(frame.rgb, factor),
            levels=COLOUR_FACTORS,
            neutral_level=1,
        ),
        *_create_sweep(
            "brightness",
            "colour",
            lambda frame, factor, _: transforms.adjust_brightness(frame.rgb, factor),
            levels=COLOUR_FACTORS,
            neutral_level=1,
        ),
        *_create_sweep(
            "hue",
            "colour",
            lambda frame, shift, _: transforms.adjust_hue(frame.rgb, shift),
            levels=HUE_SHIFTS,
            neutral_level=0,
        ),
        *_create_sweep(
            "motion blur",
            "colour",
            lambda frame, fraction, _: blur_horizontally(frame.rgb, fraction),
            levels=(0.02, 0.05),
            neutral_level=0,
            is_augmented=False,
        ),
    ]


def _create_depth_conditions() -> list[Condition]:
    return [
        *_create_sweep(
            "depth range",
            "depth",
            lambda frame, ratio, _: compress_range(frame.depth, ratio, 0),
            levels=(0.1, 0.2, 1 / 3),
            neutral_level=1,
        ),
        *_create_sweep(
            "offset at range 0.1",
            "depth",
            lambda frame, offset, _: compress_range(frame.depth, 0.1, offset),
            levels=[tenths / 10 for tenths in range(1, 10)],
        ),
        *_create_sweep(
            "range and offset",
            "depth",
            lambda frame, level, _: compress_range(frame.depth, *RANGES_AND_OFFSETS[level]),
            levels=RANGES_AND_OFFSETS,
        ),
        *_create_sweep(
            "depth scale",
            "depth",
            lambda frame, factor, _: frame.depth * factor,
            levels=(0.5, 0.8, 1.25, 2),
            neutral_level=1,
        ),
        *_create_sweep(
            "noise at 1 m",
            "depth",
            lambda frame, std, random_values: add_noise(frame.depth[None], std, random_values)[0],
            levels=(0.002, 0.005, 0.02),
            neutral_level=0,
        ),
        *_create_sweep(
            "holes",
            "depth",
            lambda frame, fraction, random_values: add_depth_holes(frame.depth[None], fraction, random_values)[0],
            levels=(0.25, 0.5, 0.75),
            neutral_level=0,
        ),
        *_create_sweep(
            "misregistration",
            "depth",
            lambda frame, fraction, _: shift_depth(frame.depth, fraction),
            levels=(0.01, 0.02, 0.05),
            neutral_level=0,
        ),
        *_create_sweep(
            "depth rotation",
            "depth",
            lambda frame, angle_deg, _: transforms.rotate(frame.depth, angle_deg),
            levels=(2, 5, 10),
            neutral_level=0,
            is_augmented=False,
        ),
        *_create_sweep(
            "covered depth",
            "depth",
            lambda frame, fraction, _: cover_depth(frame.depth, fraction),
            levels=(0.1, 0.25, 0.5),
            neutral_level=0,
            is_augmented=False,
        ),
        *_create_sweep(
            "in place of depth",
            "depth",
            lambda frame, *_: convert_grey_to_depth(frame),
            levels=["grey image"],
        ),
        *_create_sweep(
            "depth orientation",
            "depth",
            lambda frame, *_: frame.depth.flip(1),
            levels=["upside down"],
            is_augmented=False,
        ),
    ]


def create_scene_conditions(read_scene_set: Callable[[str, Sequence[int]], Iterable[Sample]]) -> list[Condition]:
    """`read_scene_set(name, frame_indices)` returns the samples that replace the clean ones."""

    def replace_samples(name: str, samples: Sequence[Sample]) -> Iterable[Sample]:
        return read_scene_set(name, [sample.frame_index for sample in samples])

    return [
        Condition(
            sweep,
            scene_set.level,
            modality,
            is_augmented,
            partial(replace_samples, name),
            neutral_level,
            scene_set=name,
        )
        for sweep, (modality, is_augmented, neutral_level) in SCENE_SWEEPS.items()
        for name, scene_set in SCENE_SETS.items()
        if scene_set.sweep == sweep and name != BASE_SET
    ]


def select_extremes(conditions: Sequence[Condition]) -> list[Condition]:
    """Keep categorical levels, and each numeric sweep's farthest level on either side of its neutral level."""

    def is_extreme(condition: Condition) -> bool:
        if isinstance(condition.level, str):
            return True
        levels = [other.level for other in conditions if other.sweep == condition.sweep]
        if not isinstance(condition.neutral_level, str):
            levels.append(condition.neutral_level)
        return condition.level in (min(levels), max(levels))

    return list(filter(is_extreme, conditions))
