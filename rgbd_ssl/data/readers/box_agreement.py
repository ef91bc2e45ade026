"""Validation of a depth unit against 3D boxes, which are in metres."""

from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np

from rgbd_ssl.data.decoders.units import DEPTH_UNIT_REMEDY, subsample_indices
from rgbd_ssl.data.frame import Frame, FrameDataset
from rgbd_ssl.errors import InputError, UnreadableFileError
from rgbd_ssl.geometry.boxes import project_bounds

DEPTH_TOLERANCE = 1.1
ALTERNATIVE_FACTORS = np.concatenate([np.geomspace(2, 2000, 60), 1 / np.geomspace(2, 2000, 60)])
"""Scale factors on the depth that represent other units."""
MIN_AGREEMENT = 0.3
MAX_DISAGREEMENT = 0.1


def verify_depth_unit(frames: FrameDataset, annotated_indices: Sequence[int]) -> None:
    """Mark an assumed unit as verified if depth lies in the boxes, and raise if it does so only in another unit."""
    if frames.info.depth_kind != "metric":
        return
    box_scores: list[np.ndarray] = []
    for index in subsample_indices(len(annotated_indices)):
        with suppress(UnreadableFileError):
            box_scores += _measure_agreement(frames.read_frame(annotated_indices[index]))
    if not box_scores:
        return
    scores = np.mean(box_scores, axis=0)
    agreement = scores[0]
    best_alternative = scores[1:].max()
    factor = float(np.median(ALTERNATIVE_FACTORS[scores[1:] == best_alternative]))
    # One or two boxes may be occluded or hollow, which explains a small factor.
    is_conclusive = len(box_scores) >= 3 or not 1 / 3 < factor < 3
    if is_conclusive and best_alternative >= MIN_AGREEMENT and agreement < MAX_DISAGREEMENT * best_alternative:
        raise InputError(
            f"In {frames.info.source}, depth in the unit {frames.info.depth_unit} is about {1 / factor:.2g} times "
            f"the distance of the 3D boxes. Specify the boxes in metres, and depth_scale in stored units per metre. "
            f"Or: {DEPTH_UNIT_REMEDY}."
        )
    if frames.info.unit_source == "assumed" and agreement >= MIN_AGREEMENT and agreement > best_alternative:
        frames.info.unit_source = "verified"


def _measure_agreement(frame: Frame) -> Iterator[np.ndarray]:
    """Per box, the fraction of its central pixels within its depth range: unscaled, then per alternative factor."""
    if not frame.boxes:
        return
    corners = frame.boxes.corners()
    corners = corners[corners[..., 2].amin(1) > 0]
    factors = np.array([1, *ALTERNATIVE_FACTORS])
    for bounds, distances in zip(
        project_bounds(corners, frame.resolve_intrinsics()).numpy(), corners[..., 2].numpy(), strict=True
    ):
        margin = (bounds[2:] - bounds[:2]) / 4
        left, top = (bounds[:2] + margin).round().clip(0, 1e6).astype(int)
        right, bottom = (bounds[2:] - margin + 1).round().clip(0, 1e6).astype(int)
        window = frame.depth[0, top:bottom, left:right].numpy()
        depths = np.sort(window[window > 0])
        if depths.size:
            start = depths.searchsorted(distances.min() / DEPTH_TOLERANCE / factors)
            stop = depths.searchsorted(distances.max() * DEPTH_TOLERANCE / factors)
            yield (stop - start) / depths.size
