"""Batched colour augmentation. Each view's parameters come from its row of uniform random values."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.config.checks import check_fractions, check_positive
from rgbd_ssl.devices.selection import prefers_static_shapes

RANDOM_VALUE_COUNT = 9
MAX_BLUR_RADIUS = 6
BLUR_TRUNCATION = 4.5
"""The kernel radius that suffices, in standard deviations."""
LUMA = (0.299, 0.587, 0.114)


@dataclass(frozen=True)
class ColourSettings:
    """Colour augmentation."""

    jitter: float = 0.5
    """The probability of colour jitter: brightness, contrast, saturation and hue."""
    brightness: float = 0.4
    """The brightness factor is uniform in 1 ± this."""
    contrast: float = 0.4
    """The contrast factor is uniform in 1 ± this."""
    saturation: float = 0.2
    """The saturation factor is uniform in 1 ± this."""
    hue: float = 0.03
    """The maximum hue rotation, in turns."""
    grey: float = 0.05
    """The probability of conversion to greyscale."""
    blur: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The probability of Gaussian blur for the first view, the second view and the local views."""
    blur_sigma: tuple[float, float] = (0.1, 2.0)
    """The range of the blur's standard deviation, in pixels."""
    solarise: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The probability of solarisation for the first view, the second view and the local views."""

    def __post_init__(self) -> None:
        names = ("jitter", "brightness", "contrast", "saturation", "hue", "grey", "blur", "solarise")
        check_fractions(self, "views.colour", names)
        check_positive(self, "views.colour", ("blur_sigma",))


def augment_colour(rgb: Tensor, random_values: Tensor, settings: ColourSettings, view_index: int) -> Tensor:
    """(N, 3, H, W) uint8 to float in [0, 1], with (N, RANDOM_VALUE_COUNT) uniform `random_values`.

    `view_index` indexes `settings.blur` and `settings.solarise`.
    """
    jitter_value, *strength_values, grey_value, blur_value, sigma_value, solarise_value = random_values.unbind(1)
    limits = (settings.brightness, settings.contrast, settings.saturation, settings.hue)
    is_jittered = jitter_value < settings.jitter
    brightness, contrast, saturation, hue = (
        (2 * value - 1) * limit * is_jittered for value, limit in zip(strength_values, limits, strict=True)
    )
    saturation = (1 + saturation) * (grey_value >= settings.grey)
    rgb = jitter_colour(rgb.float(), (1 + brightness) / 255, 1 + contrast, saturation, hue)
    if settings.blur[view_index]:
        low, high = settings.blur_sigma
        is_blurred = blur_value < settings.blur[view_index]
        sigma = torch.where(is_blurred, low + (high - low) * sigma_value, 1e-3)
        rgb = _transform_rows(is_blurred, blur_images, rgb, sigma)
    if settings.solarise[view_index]:
        is_solarised = solarise_value < settings.solarise[view_index]
        double_threshold = torch.where(is_solarised, 1.0, 2.0)[:, None, None, None]
        rgb = _transform_rows(is_solarised, _apply_solarisation, rgb, double_threshold)
    return rgb


def _transform_rows(
    row_mask: Tensor, transform: Callable[[Tensor, Tensor], Tensor], rgb: Tensor, parameter: Tensor
) -> Tensor:
    """Outside `row_mask`, `parameter` must make `transform` the identity: only a CPU skips those rows."""
    if prefers_static_shapes(row_mask.device):
        return transform(rgb, parameter)
    for (row,) in row_mask.nonzero().tolist():
        rows = slice(row, row + 1)
        rgb[rows] = transform(rgb[rows], parameter[rows])
    return rgb


def _apply_solarisation(rgb: Tensor, double_threshold: Tensor) -> Tensor:
    """Reflect the values above a threshold about it."""
    return rgb.minimum(double_threshold - rgb)


def jitter_colour(rgb: Tensor, brightness: Tensor, contrast: Tensor, saturation: Tensor, hue: Tensor) -> Tensor:
    """Colour jitter of (N, 3, H, W) by (N,) parameters, as one affine map per image that is clamped once.

    `hue` is a rotation about the grey axis, in turns; the other three are factors.
    """
    identity = torch.eye(3, device=rgb.device)
    luma = sum(weight * identity[channel] for channel, weight in enumerate(LUMA))
    to_grey = torch.ones_like(identity) * luma
    angle = (2 * math.pi * hue)[:, None, None]
    hue_rotation = angle.cos() * identity + angle.sin() * (identity.roll(1, 0) - identity.roll(-1, 0)) / math.sqrt(3)
    matrix = to_grey + saturation[:, None, None] * ((identity - to_grey) @ hue_rotation @ (identity - to_grey))
    pixels = rgb.flatten(2)
    offset = (pixels.mean(2) * luma).sum(1) * brightness * (1 - contrast)
    matrix = matrix * (brightness * contrast)[:, None, None]
    return torch.bmm(matrix, pixels).add_(offset[:, None, None]).clamp_(0, 1).view_as(rgb)


def blur_images(rgb: Tensor, sigma: Tensor) -> Tensor:
    """Gaussian blur of (N, 3, H, W) with (N,) standard deviations in pixels, and reflection padding."""
    radius = min(MAX_BLUR_RADIUS, min(rgb.shape[-2:]) - 1)
    if not prefers_static_shapes(rgb.device):
        radius = min(radius, int(BLUR_TRUNCATION * sigma.max()))
    offsets = torch.arange(-radius, radius + 1, device=rgb.device)
    # Clamping the tails keeps denormal numbers, which are slow, out of the sums.
    kernels = (-0.5 * (offsets / sigma[:, None]) ** 2).clamp(min=-25).softmax(1)
    weights = kernels[:, radius:, None, None, None]
    blurred = F.pad(rgb, (radius,) * 4, mode="reflect")
    # Adding shifted copies takes a CPU half the time of a depthwise convolution.
    for axis in (2, 3):
        shifted = [blurred.narrow(axis, start, rgb.shape[axis]) for start in range(2 * radius + 1)]
        blurred = shifted[radius] * weights[:, 0]
        for offset in range(1, radius + 1):
            blurred.addcmul_(shifted[radius - offset] + shifted[radius + offset], weights[:, offset])
    return blurred.clamp_(0, 1)
