"""Omni3D's greedy matching, vectorised over images, categories, ranges and IoU thresholds."""

from typing import NamedTuple

import numpy as np

FALSE_POSITIVE = 0
TRUE_POSITIVE = 1
IGNORED = 2


class Pairs(NamedTuple):
    """Detections and ground-truth boxes of the same image and category. Each field is (P,)."""

    detection_indices: np.ndarray
    truth_indices: np.ndarray
    ious: np.ndarray


def match_detections(
    pairs: Pairs, ranks: np.ndarray, thresholds: np.ndarray, truth_ignored: np.ndarray, ignore_unmatched: np.ndarray
) -> np.ndarray:
    """(D, ranges, thresholds) of FALSE_POSITIVE, TRUE_POSITIVE or IGNORED.

    ranks: (D,), each detection's rank by score within its image and category.
    truth_ignored: (G, ranges).
    ignore_unmatched: (D, ranges), true where an unmatched detection is ignored.
    """
    unmatched_outcomes = np.where(ignore_unmatched, IGNORED, FALSE_POSITIVE).astype(np.int8)
    outcomes = np.repeat(unmatched_outcomes[..., None], len(thresholds), axis=2)
    candidates = np.flatnonzero(pairs.ious >= thresholds.min())
    if not len(candidates):
        return outcomes
    is_matched = np.zeros((*truth_ignored.shape, len(thresholds)), bool)
    sort_keys = (pairs.truth_indices, pairs.ious, pairs.detection_indices, ranks[pairs.detection_indices])
    # In this order a detection's later pairs have priority: higher IoU, then the higher ground-truth index.
    order = candidates[np.lexsort([key[candidates] for key in sort_keys])]
    # Detections of equal rank never compete for a box, so each rank is one vectorised step.
    rank_starts = np.flatnonzero(np.diff(ranks[pairs.detection_indices[order]])) + 1
    for pair_indices in np.split(order, rank_starts):
        detection_indices, truth_indices, ious = (column[pair_indices] for column in pairs)
        is_first = np.diff(detection_indices, prepend=-1) != 0
        is_available = (ious[:, None, None] >= thresholds) & ~is_matched[truth_indices]
        # A box that is not ignored outranks every ignored box.
        pair_count = len(pair_indices)
        priority = np.arange(1, pair_count + 1)[:, None] + pair_count * ~truth_ignored[truth_indices]
        priority = priority.astype(np.int32)[..., None] * is_available
        max_priority = np.maximum.reduceat(priority, np.flatnonzero(is_first))
        is_selected = is_available & (priority == max_priority[is_first.cumsum() - 1])
        rows, range_indices, threshold_indices = np.nonzero(is_selected)
        is_matched[truth_indices[rows], range_indices, threshold_indices] = True
        matched_outcomes = np.where(truth_ignored[truth_indices[rows], range_indices], IGNORED, TRUE_POSITIVE)
        outcomes[detection_indices[rows], range_indices, threshold_indices] = matched_outcomes
    return outcomes


def compute_average_precision(outcomes: np.ndarray, truth_counts: np.ndarray) -> np.ndarray:
    """101-point AP (ranges, thresholds) in percent; NaN for a range without ground truth.

    `outcomes` is one category's, (D, ranges, thresholds) by descending score. `truth_counts` is (ranges,).
    """
    scores = np.full(outcomes.shape[1:], np.nan)
    recall_levels = np.linspace(0, 1, 101)
    for range_index in np.flatnonzero(truth_counts):
        for threshold_index, column in enumerate(np.ascontiguousarray(outcomes[:, range_index].T)):
            # Precision has its local maxima at true positives, so only those are evaluated.
            detection_counts = np.flatnonzero(column[column != IGNORED]) + 1
            true_positives = np.arange(1, len(detection_counts) + 1)
            precisions = np.append(true_positives / detection_counts, 0)
            envelope = np.maximum.accumulate(precisions[::-1])[::-1]
            recalls = true_positives / truth_counts[range_index]
            scores[range_index, threshold_index] = 100 * envelope[recalls.searchsorted(recall_levels)].mean()
    return scores
