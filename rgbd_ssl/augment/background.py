"""Background corruptions: replacing or recolouring the pixels beyond a distance."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import Tensor

from rgbd_ssl.augment.depth import compute_depth_range
from rgbd_ssl.data.frame import Frame
from rgbd_ssl.geometry.normals import compute_normals

CREASE_COSINE = 0.98
"""Neighbouring pixels whose normals have a lower cosine (over 11° apart) lie on different surfaces."""
MIN_SURFACE_PIXELS = 24
GREY_LEVEL = 200
MIN_MEAN_LEVEL = 8
PATTERN_CELL_COUNTS = (8, 64)
"""The range of a random pattern's resolution along each axis."""


def replace_behind(frame: Frame, source: Frame, distance: float, max_distance: float) -> Frame:
    """Pixels beyond `distance` (metres) show `source`, whose depth is rescaled to [distance, max_distance].

    Holes in either frame remain holes.
    """
    is_background = frame.depth > distance
    near, far = compute_depth_range(source.depth)
    scale_factor = (max_distance - distance) / (far - near).clamp(min=1e-6)
    source_depth = (distance + (source.depth - near) * scale_factor) * (source.depth > 0)
    labels = frame.labels
    if labels is not None and source.labels is not None:
        labels = torch.where(is_background[0], source.labels, labels)
    rgb = source.rgb.where(is_background, frame.rgb)
    return replace(frame, rgb=rgb, depth=source_depth.where(is_background, frame.depth), labels=labels)


def repaint_behind(frame: Frame, distance: float, generator: np.random.Generator) -> Frame:
    """Recolour each surface beyond `distance` (metres).

    The background is first normalised to a light grey and loses some contrast. Otherwise a dark one would stay dark,
    and a textured one textured.
    """
    gain = sample_surface_gains(frame, generator)
    is_background = frame.depth > distance
    mean = (frame.rgb * is_background).sum((1, 2), keepdim=True) / is_background.sum().clamp(min=1)
    shading = 1 + generator.random() * (frame.rgb / mean.clamp(min=MIN_MEAN_LEVEL) - 1)
    return replace(frame, rgb=(GREY_LEVEL * shading * gain).clamp_(max=255).byte().where(is_background, frame.rgb))


def sample_surface_gains(frame: Frame, generator: np.random.Generator) -> Tensor:
    """(3, H, W): for each surface a random colour or, half the time, a two-colour pattern."""
    surface_ids = segment_surfaces(frame)
    palettes = 1 - generator.random((2, int(surface_ids.max()) + 1, 3), np.float32)
    palettes *= generator.uniform(1, 1.5) * (1 - generator.random() * generator.random(3, np.float32))
    gain, pattern_gain = torch.from_numpy(palettes)[:, surface_ids].permute(0, 3, 1, 2)  # Each (3, H, W).
    if generator.random() < 0.5:
        noise = generator.standard_normal((1, 1, *generator.integers(*PATTERN_CELL_COUNTS, size=2)), np.float32)
        pattern = F.interpolate(torch.from_numpy(noise), frame.size, mode="bilinear")[0].mul_(6).sigmoid_()
        gain.lerp_(pattern_gain, pattern)
    return gain


def segment_surfaces(frame: Frame) -> Tensor:
    """(H, W) int64 ids of the smooth connected surfaces. Creases, holes and small components take the nearest id."""
    normals = compute_normals(frame.depth[None], frame.resolve_intrinsics()[None])[0].numpy()
    is_smooth = np.ones(frame.size, bool)
    is_smooth[1:] &= (normals[:, 1:] * normals[:, :-1]).sum(0) > CREASE_COSINE
    is_smooth[:, 1:] &= (normals[:, :, 1:] * normals[:, :, :-1]).sum(0) > CREASE_COSINE
    component_ids = ndimage.label(is_smooth)[0]
    is_surface = is_smooth & (np.bincount(component_ids.ravel()) >= MIN_SURFACE_PIXELS)[component_ids]
    nearest_indices = ndimage.distance_transform_edt(~is_surface, return_distances=False, return_indices=True)
    return torch.from_numpy(component_ids[tuple(nearest_indices)]).long()
