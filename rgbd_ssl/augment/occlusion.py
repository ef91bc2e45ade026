"""Occlusion: a region of another frame, with its labels, is pasted in front of a view (CutMix in 3D)."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.data.frame import Frame

AREA_FRACTIONS = (0.05, 0.4)
MASK_CELL_COUNTS = (2, 10)
"""The range of the mask's resolution along each axis. Unequal counts give elongated regions."""
DISTANCE_RATIOS = (0.4, 0.95)
"""The occluder's median depth, as a fraction of the depth of the view's foreground."""
FOREGROUND_QUANTILE = 0.05


def sample_occlusion_mask(size: tuple[int, int], generator: np.random.Generator) -> Tensor:
    """(1, H, W) bool: smooth random regions."""
    noise = generator.standard_normal((1, 1, *generator.integers(*MASK_CELL_COUNTS, size=2)), np.float32)
    field = F.interpolate(torch.from_numpy(noise), size, mode="bicubic", align_corners=True)[0]
    return field > float(np.quantile(field.numpy()[0, ::2, ::2], 1 - generator.uniform(*AREA_FRACTIONS)))


def paste_occluder(view: Frame, source: Frame, mask: Tensor, distance_ratio: float) -> Frame:
    """The pixels of (1, H, W) `mask` show `source`, scaled about the camera, which preserves its normals and holes.

    Without this, a model learns that whatever is nearest is an object.
    """
    view_depths = view.depth[view.depth > 0].numpy()
    source_depths = source.depth[mask & (source.depth > 0)].numpy()
    scale_factor = 1.0
    if view_depths.size and source_depths.size:
        scale_factor = distance_ratio * float(np.quantile(view_depths, FOREGROUND_QUANTILE) / np.median(source_depths))
    labels = view.labels
    if labels is not None and source.labels is not None:
        labels = source.labels.where(mask[0], labels)
    depth = (scale_factor * source.depth).where(mask, view.depth)
    return replace(view, rgb=source.rgb.where(mask, view.rgb), depth=depth, labels=labels)


def occlude_view(view: Frame, source: Frame, generator: np.random.Generator) -> Frame:
    """Runs in a data worker. `source` is a view of another frame, of the same size."""
    mask = sample_occlusion_mask(view.size, generator)
    return paste_occluder(view, source, mask, generator.uniform(*DISTANCE_RATIOS))
