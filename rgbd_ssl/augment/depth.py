"""Batched depth augmentation that imitates sensor errors. A hole (depth 0) always remains one."""

from dataclasses import dataclass
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.config.checks import check_fractions

RANDOM_VALUE_COUNT = 8
FIELD_SIDE = 512


@dataclass(frozen=True)
class DepthSettings:
    """Depth augmentation."""

    holes: float = 0.5
    """The probability of adding depth holes to a view."""
    hole_share: float = 0.4
    """The maximum expected fraction of a view that the holes cover."""
    noise: float = 0.001
    """The depth noise's maximum standard deviation at 1 m, in metres. It grows with distance squared, up to 5 m."""
    scale: float = 0.1
    """Depth scale jitter: depth is multiplied or divided by up to 1 + scale."""

    def __post_init__(self) -> None:
        check_fractions(self, "views.depth", vars(self))


def augment_depth(depth: Tensor, random_values: Tensor, settings: DepthSettings) -> Tensor:
    """depth: (N, 1, H, W), metres. random_values: (N, RANDOM_VALUE_COUNT), uniform."""
    scale_value, noise_value, holes_value, fraction_value = random_values[:, :4, None, None, None].unbind(1)
    if settings.scale:
        depth = depth * (1 + settings.scale) ** (2 * scale_value - 1)
    if settings.noise:
        depth = add_noise(depth, settings.noise * noise_value, random_values[:, 4:6])
    if settings.holes:
        hole_fraction = (holes_value < settings.holes) * fraction_value * settings.hole_share
        depth = add_depth_holes(depth, hole_fraction, random_values[:, 6:8])
    return depth


def add_noise(depth: Tensor, std_at_one_metre: Tensor | float, random_values: Tensor) -> Tensor:
    """Gaussian noise that grows with distance squared, up to 5 m. (N, 2) `random_values` select the pattern."""
    gaussian_field, _ = _get_noise_fields(depth.device)
    noise = _crop_field(gaussian_field, random_values, *depth.shape[-2:])
    return depth * (1 + (std_at_one_metre * depth.clamp(max=5) * noise).clamp(-0.5, 0.5))


def compute_depth_range(depth: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest and farthest measurement of each (..., H, W) image; both 0 where there is none."""
    far = depth.amax((-2, -1), keepdim=True)
    return torch.where(depth > 0, depth, far).amin((-2, -1), keepdim=True), far


def compress_range(depth: Tensor, ratio: Tensor | float, offset: Tensor | float) -> Tensor:
    """Benschop's z′ = zmin + (zmax − zmin)(r·n + o), where n is z scaled to [0, 1], on measured pixels."""
    near, far = compute_depth_range(depth)
    return (near + ratio * (depth - near) + offset * (far - near)) * (depth > 0)


def add_depth_holes(depth: Tensor, fraction: Tensor | float, random_values: Tensor) -> Tensor:
    """Zero irregular regions that cover `fraction` on average. (N, 2) `random_values` select the pattern."""
    _, fractal_field = _get_noise_fields(depth.device)
    return depth * (_crop_field(fractal_field, random_values, *depth.shape[-2:]) >= fraction)


@cache
def _get_noise_fields(device: torch.device) -> tuple[Tensor, Tensor]:
    """Gaussian white noise, and fractal noise with a uniform marginal. Views crop them, so need no device generator."""
    generator = torch.Generator().manual_seed(0)
    fractal = torch.zeros(1, 1, FIELD_SIDE, FIELD_SIDE)
    for resolution, weight in ((16, 1.0), (48, 0.7), (160, 0.3)):
        octave = torch.randn(1, 1, resolution, resolution, generator=generator)
        fractal += weight * F.interpolate(octave, (FIELD_SIDE, FIELD_SIDE), mode="bicubic")
    uniform = fractal.flatten().argsort().argsort().view(FIELD_SIDE, FIELD_SIDE) / FIELD_SIDE**2
    return torch.randn(FIELD_SIDE, FIELD_SIDE, generator=generator).to(device), uniform.to(device)


def _crop_field(field: Tensor, random_values: Tensor, height: int, width: int) -> Tensor:
    """(N, 1, height, width) crops that wrap around, at offsets given by (N, 2) uniform `random_values`."""
    offsets = (random_values * FIELD_SIDE).long()
    rows = (offsets[:, :1] + torch.arange(height, device=field.device)) % FIELD_SIDE
    columns = (offsets[:, 1:] + torch.arange(width, device=field.device)) % FIELD_SIDE
    return field[rows[:, :, None], columns[:, None, :]][:, None]
