"""The check that depth edges meet colour edges. It stops only on evidence: a far alignment that fits much better."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from rgbd_ssl.console import logger
from rgbd_ssl.data.frame import Frame, FrameDataset
from rgbd_ssl.errors import InputError
from rgbd_ssl.geometry.edge_agreement import (
    MAX_SHIFT,
    SCALES,
    WORKING_SIDE,
    compute_displacements,
    extract_edges,
    score_candidates,
    score_unmoved,
)

OVERRIDE_OPTION = "--assume-registered (--data.assume_registered true in training; assume_registered=True in Python)"
SURVEYED_FRAMES = 64
MAX_GROUPS = 4
FRAMES_PER_GROUP = 4
NEAR_DISPLACEMENT = 0.045
FAR_DISPLACEMENT = 0.055
"""Fractions of the image's longer side. A Kinect's raw depth, as in 7-Scenes, is off by 0.04 and remains useful."""
CONCLUSIVE_SCORE = 8.0
MIN_FAR_SCORE = 7.0
MIN_FAR_RATIO = 1.7
MAX_CHANCE_SCORE = 2.5


def select_evenly[Item](items: Sequence[Item], count: int) -> list[Item]:
    return [items[index] for index in np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(int)]


def group_indices(frame_count: int, get_key: Callable[[int], str]) -> dict[str, list[int]]:
    """An even sample of frame indices, by key."""
    groups = defaultdict(list)
    for index in select_evenly(range(frame_count), SURVEYED_FRAMES):
        groups[get_key(index)].append(index)
    return groups


def check_registration(frames: FrameDataset) -> None:
    """Raise if a sampled recording is grossly unregistered. A registered one usually costs one decoded frame."""
    groups = list(group_indices(len(frames), frames.get_recording).values())
    # One frame of many may be blurred or out of sync, so short recordings are judged together.
    pooled = [index for indices in groups if len(indices) < FRAMES_PER_GROUP for index in indices]
    groups = [indices for indices in groups if len(indices) >= FRAMES_PER_GROUP]
    for indices in [*select_evenly(groups, MAX_GROUPS), pooled]:
        _check_frames(frames, select_evenly(indices, FRAMES_PER_GROUP))


def _iter_readable(frames: FrameDataset, indices: Sequence[int]) -> Iterator[Frame]:
    for index in indices:
        with suppress(InputError):  # It is reported when the frame is used.
            yield frames.read_frame(index)


def _check_frames(frames: FrameDataset, indices: Sequence[int]) -> None:
    scores = []
    for frame in _iter_readable(frames, indices):
        if max(frame.size) < WORKING_SIDE:
            return
        if (edges := extract_edges(frame.rgb, frame.depth)) is None:
            continue
        if score_unmoved(edges) >= CONCLUSIVE_SCORE:
            return
        scores.append(score_candidates(edges))
        mean_scores = np.mean(scores, axis=0)
        displacements = compute_displacements((edges.depth.shape[0], edges.depth.shape[1]))
        near_score = mean_scores[displacements <= NEAR_DISPLACEMENT].max()
        if near_score >= max(CONCLUSIVE_SCORE, mean_scores.max()):
            return
    if not scores:
        return
    best = np.unravel_index(
        np.where(displacements > FAR_DISPLACEMENT, mean_scores, -np.inf).argmax(), mean_scores.shape
    )
    if mean_scores[best] >= max(MIN_FAR_SCORE, MIN_FAR_RATIO * near_score):
        side = max(frame.size)
        shift_y, shift_x = ((index - MAX_SHIFT) * side / WORKING_SIDE for index in best[1:])
        raise InputError(
            f"The depth of {frames.info.source} is not registered to its colour: in frames such as {frame.id}, edges "
            f"are about {displacements[best] * side:.0f} pixels apart. They meet after scaling depth by "
            f"{SCALES[best[0]]:.2f} and shifting it by ({shift_x:.0f}, {shift_y:.0f}) pixels, so it is from another "
            "camera, or the calibration is wrong. Record aligned depth, or pass both cameras' intrinsics and their "
            f"extrinsics with --intrinsics FILE. To use it as it is, pass {OVERRIDE_OPTION}."
        )
    if len(scores) == FRAMES_PER_GROUP and near_score < MAX_CHANCE_SCORE:
        note = (
            f"Depth edges do not meet colour edges in frames such as {frame.id}. "
            "Check the pairing, the orientation and the registration with rgbd-ssl inspect."
        )
        frames.info.notes.append(note)
        logger.warning(note)
