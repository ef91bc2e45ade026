"""The depth gate: depth is used only in the frames and tiles where it agrees with colour as in training."""

import torch
from torch import Tensor

from rgbd_ssl.data.frame import FrameDataset
from rgbd_ssl.geometry.agreement import compute_tiled_agreement, expand_tiles
from rgbd_ssl.segmentation.config import SegmenterConfig

CALIBRATION_FRAME_COUNT = 64
MARGIN = 0.25
"""Darkness and frames without edges score about 0, which must pass."""
REJECTED_FRAME_FRACTION = 0.05
REJECTED_TILE_FRACTION = 0.02
"""The most that the gate rejects of the training frames, and of their tiles."""
MAX_AGREEMENT = 14.0
"""Real depth has far fewer edges than colour. Above this it is a copy of the image, such as an infrared stream."""


def calibrate_gate(config: SegmenterConfig, frames: FrameDataset) -> None:
    """Set the scores that pass. A sensor that was misaligned in training stays in use with the same misalignment."""
    sample = frames.subsample_frames(CALIBRATION_FRAME_COUNT).iter_readable()
    scores = [compute_tiled_agreement(frame.rgb[None], frame.depth[None]) for frame in sample]
    frame_scores, tile_scores = map(torch.cat, zip(*scores, strict=True))
    high = round(max(MAX_AGREEMENT, 1.25 * float(frame_scores.max())), 2)
    config.gate = True
    config.agreement_range = (_compute_threshold(frame_scores, REJECTED_FRAME_FRACTION), high)
    config.min_tile_agreement = _compute_threshold(tile_scores, REJECTED_TILE_FRACTION)


def _compute_threshold(scores: Tensor, rejected_fraction: float) -> float:
    return round(min(0.0, float(scores.quantile(rejected_fraction))) - MARGIN, 2)


def apply_gate(config: SegmenterConfig, rgb: Tensor, depth: Tensor) -> tuple[Tensor, Tensor]:
    """`depth` with holes in the rejected frames and tiles, and the (B,) mask of the rejected frames."""
    assert config.agreement_range
    low, high = config.agreement_range
    scores = compute_tiled_agreement(rgb, depth)
    is_rejected = (scores.frames < low) | (scores.frames > high)
    rejected_mask = is_rejected[:, None, None, None]
    if config.min_tile_agreement is not None:
        rejected_mask = rejected_mask | (expand_tiles(scores.tiles, depth.shape[2:]) < config.min_tile_agreement)
    return torch.where(rejected_mask, 0, depth), is_rejected
