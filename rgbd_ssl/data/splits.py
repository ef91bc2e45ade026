"""Holding out validation frames from a training set."""

import zlib
from collections import defaultdict

import numpy as np

from rgbd_ssl.data.frame import FrameDataset

MIN_HELD_OUT = 4
MAX_HELD_OUT_NEIGHBOURS = 200


def hold_out_frames(
    frames: FrameDataset, count: int, candidates: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The training indices, and about `count` held-out indices among `candidates` (by default all frames).

    Whole recordings are held out, or the tail of the only one: adjacent video frames are near duplicates, so a random
    split would inflate every score.
    """
    indices = np.arange(len(frames))
    candidates = indices if candidates is None else candidates
    if not count or not len(candidates):
        return indices, indices[:0]
    if len(set(map(frames.get_recording, range(len(frames))))) == 1:
        # The minimal set that pretraining held out is not split further, since its frames are adjacent.
        tail = candidates if len(candidates) <= MIN_HELD_OUT < len(frames) // 2 else candidates[-count:]
        return np.setdiff1d(indices, tail), tail
    indices_by_recording = defaultdict(list)
    for index in candidates.tolist():
        indices_by_recording[frames.get_recording(index)].append(index)
    # Recordings of at most `count` frames come first, in checksum order; longer ones follow, shortest first.
    order = sorted(
        indices_by_recording,
        key=lambda name: (max(count, len(indices_by_recording[name])), zlib.crc32(ascii(name).encode())),
    )
    held_out: list[int] = []
    for name in order[:-1] if len(candidates) == len(frames) else order:
        if len(held_out) >= count or (len(held_out) >= MIN_HELD_OUT and len(indices_by_recording[name]) > count):
            break
        held_out += indices_by_recording[name]
    return np.setdiff1d(indices, held_out), np.array(sorted(held_out), np.int64)


def hold_out_labelled_frames(
    frames: FrameDataset, count: int, candidates: np.ndarray | None, labelled_indices: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `hold_out_frames`, for about `count` of the frames at `labelled_indices`, with their unlabelled neighbours.

    A neighbour is nearer to a held-out labelled frame of its recording than to any other labelled frame.
    """
    indices = np.arange(len(frames))
    candidates = indices if candidates is None else candidates
    labelled_candidates = np.flatnonzero(np.isin(labelled_indices, candidates))
    selected_indices = labelled_indices[hold_out_frames(frames[labelled_indices], count, labelled_candidates)[1]]
    recordings = np.array(list(map(frames.get_recording, range(len(frames)))))
    is_held_out = np.zeros(len(frames), bool)
    for name in set(recordings[selected_indices]):
        recording_indices = np.flatnonzero(recordings == name)
        is_selected = np.isin(recording_indices, selected_indices)
        is_trained = np.isin(recording_indices, labelled_indices) & ~is_selected
        if is_trained.any():
            distances = _measure_distances(is_selected)
            neighbours = np.flatnonzero(distances < _measure_distances(is_trained))
            # Labels that end early in the recording must not hold out all that follows them.
            max_count = is_selected.sum() + min(MAX_HELD_OUT_NEIGHBOURS, len(recording_indices) // 5)
            recording_indices = recording_indices[neighbours[distances[neighbours].argsort(kind="stable")[:max_count]]]
        is_held_out[recording_indices] = True
    held_out_indices = np.intersect1d(indices[is_held_out], candidates)
    return np.setdiff1d(indices, held_out_indices), held_out_indices


def _measure_distances(is_marked: np.ndarray) -> np.ndarray:
    """(N,) distances in frames to the nearest marked frame."""
    indices = np.arange(len(is_marked))
    marked_indices = indices[is_marked]
    nearest = np.searchsorted((marked_indices[1:] + marked_indices[:-1]) / 2, indices)
    return np.abs(indices - marked_indices[nearest])
