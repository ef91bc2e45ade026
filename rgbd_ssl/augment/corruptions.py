"""Corruptions under which RGB-D models are known to fail, as training augmentations."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.augment.background import repaint_behind, replace_behind
from rgbd_ssl.augment.colour import jitter_colour
from rgbd_ssl.augment.depth import add_noise, compress_range, compute_depth_range
from rgbd_ssl.augment.views import METHOD_RANDOM_VALUE_COUNT, Views
from rgbd_ssl.config.checks import check_fractions
from rgbd_ssl.data.frame import Frame

RANDOM_VALUE_COUNT = 11
RANGE_RATIOS = (0.05, 1.0)
LIGHT_GAINS = (0.02, 2.0)
NOISE_STDS_AT_ONE_METRE = (0.001, 0.02)
KEPT_FRACTIONS = (0.1, 0.8)
"""The depth quantiles between which the background begins."""
SHIFT_FRACTIONS = (0.015, 0.15)
"""Misregistration, relative to the view's short side."""


@dataclass(frozen=True)
class CorruptionSettings:
    """The probability of each corruption in a view."""

    depth_range: float = 0.1
    """Depth range corruption: the range is compressed, down to a twentieth, and shifted within the original one."""
    depth_noise: float = 0.05
    """Depth noise corruption: a standard deviation of up to 2 cm at 1 m."""
    light: float = 0.2
    """Exposure corruption: a gain from 0.02 to 2, quantised to 8 bits."""
    background: float = 0.2
    """Background corruption: the pixels beyond a random distance are recoloured, or replaced by another frame."""
    repaint: float = 0.8
    """The fraction of background corruptions that recolour each surface instead of replacing it."""
    misregistration: float = 0.2
    """Misregistration: depth shifts by up to 15% of the view, in views with both modalities and their background."""
    hue: float = 0.1
    """Hue corruption: a rotation by any angle, so that shape decides where it contradicts colour."""
    occlusion: float = 0.2
    """Occlusion: up to 40% of the view shows another frame and its labels, nearer than the view's foreground."""

    def __post_init__(self) -> None:
        check_fractions(self, "views.hazards", vars(self))


def corrupt_background(
    view: Frame, sample_source_view: Callable[[], Frame], generator: np.random.Generator, settings: CorruptionSettings
) -> Frame:
    """Runs in a data worker. `sample_source_view` returns a view of another frame, of the same size."""
    subsampled_depth = view.depth.numpy()[0, ::4, ::4]
    if not subsampled_depth.any():
        return view
    # Sampling uniformly in metres, not in quantiles, favours the gap between a foreground and its background.
    distance = generator.uniform(*np.quantile(subsampled_depth[subsampled_depth > 0], KEPT_FRACTIONS))
    if generator.random() < settings.repaint:
        return repaint_behind(view, distance, generator)
    source = sample_source_view()
    near, far = map(float, compute_depth_range(source.depth))
    return replace_behind(view, source, distance, distance + far - near)


def misregister_depth(view: Frame, generator: np.random.Generator) -> Frame:
    """Shift depth against colour and labels. The border is replicated, since a strip of holes would reveal it."""
    shift = min(view.size) * _map_to_log_uniform(SHIFT_FRACTIONS, generator.random())
    angle = generator.uniform(0, 2 * np.pi)
    shift_x = round(shift * np.cos(angle))
    shift_y = round(shift * np.sin(angle))
    return replace(view, depth=F.pad(view.depth, (shift_x, -shift_x, shift_y, -shift_y), mode="replicate"))


def apply_corruptions(views: Views, settings: CorruptionSettings) -> Views:
    """Runs on the training device, after `augment_views`, on views with RANDOM_VALUE_COUNT extra random values."""
    random_values = views.random_values[:, METHOD_RANDOM_VALUE_COUNT:]
    columns = random_values[:, :7, None, None, None].unbind(1)
    range_value, ratio_value, offset_value, light_value, gain_value, noise_value, std_value = columns
    rgb = views.rgb
    depth = views.depth
    if settings.depth_range:
        ratio = torch.where(range_value < settings.depth_range, _map_to_log_uniform(RANGE_RATIOS, ratio_value), 1)
        depth = compress_range(depth, ratio, offset_value * (1 - ratio))
    if settings.depth_noise:
        std = _map_to_log_uniform(NOISE_STDS_AT_ONE_METRE, std_value) * (noise_value < settings.depth_noise)
        depth = add_noise(depth, std, random_values[:, 7:9])
    if settings.hue:
        hue_value, angle_value = random_values[:, 9:].unbind(1)
        ones = torch.ones_like(hue_value)
        rgb = jitter_colour(rgb, ones, ones, ones, angle_value * (hue_value < settings.hue))
    if settings.light:
        gain = torch.where(light_value < settings.light, _map_to_log_uniform(LIGHT_GAINS, gain_value), 1)
        rgb = (rgb * (255 * gain)).round_().clamp_(max=255).div_(255)
    return views._replace(rgb=rgb, depth=depth)


def _map_to_log_uniform[Value: (float, Tensor)](limits: tuple[float, float], uniform: Value) -> Value:
    return limits[0] * (limits[1] / limits[0]) ** uniform
