"""Capture timestamps: parsing them from frame names, and matching two streams by them."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import pairwise
from typing import NamedTuple

import numpy as np

UNIX_TIME_RANGE_S = (9e8, 4e9)
MIN_FRAME_INTERVAL_S = 0.002
TOLERANCE_RANGE_S = (0.02, 0.125)
"""Unsynchronised sensors have a steady offset, which at low frame rates exceeds the lower bound."""
TIME_WORDS = frozenset({"t", "ts", "time", "stamp", "timestamp"})
_TIMESTAMP = re.compile(r"[0-9]*\.[0-9]+|[0-9]{13,19}")


def parse_timestamps(keys: Iterable[str]) -> dict[str, dict[str, float]]:
    """Seconds by frame key, grouped by the remainder of the key, which identifies the camera."""
    times: defaultdict[str, dict[str, float]] = defaultdict(dict)
    for key in keys:
        words = key.split()
        for index in reversed(range(len(words))):
            seconds = _parse_seconds(words[index], words[index - 1] if index else "")
            if seconds is not None:
                times[" ".join(words[:index] + words[index + 1 :])][key] = seconds
                break
    return {camera: by_key for camera, by_key in times.items() if not _is_counter(sorted(by_key.values()))}


def _parse_seconds(word: str, previous_word: str) -> float | None:
    if len(word) > 40 or not _TIMESTAMP.fullmatch(word):
        return None
    seconds = float(word)
    while seconds > 1e11:  # Milli-, micro- or nanoseconds since 1970.
        seconds /= 1000
    if UNIX_TIME_RANGE_S[0] <= seconds < UNIX_TIME_RANGE_S[1]:
        return seconds
    # A long integer outside that range is a date such as 20240131120000, and `take1.0003` is frame 3 of take 1.
    is_numbered_name = previous_word.isalpha() and previous_word not in TIME_WORDS and seconds < 100
    return None if "." not in word or is_numbered_name else seconds


def _is_counter(times: list[float]) -> bool:
    """Whether sorted values such as 1.0003 and 1.0004 are closer than a camera's frames."""
    dense_count = sum(later - earlier < MIN_FRAME_INTERVAL_S for earlier, later in pairwise(times))
    # Unix times may arrive in bursts, but in `1700000000_000003` and `1700000000_000004` all are dense.
    return dense_count > (0 if times[0] < UNIX_TIME_RANGE_S[0] else max(1, len(times) / 2))


class TimeMatches(NamedTuple):
    colour: np.ndarray
    """(N,) indices into the colour stream, in time order."""
    depth: np.ndarray
    tolerance_s: float
    median_gap_s: float
    """Between mutual nearest neighbours, including those beyond the tolerance."""
    colour_count: int
    depth_count: int

    def describe_drops(self, source: object, colour_name: str, depth_name: str) -> list[str]:
        """Sentences on the images without a partner, and on a large offset between the streams."""
        pair_count = len(self.colour)
        if not self.colour_count or not self.depth_count:
            return []
        offset = f"In {source}, {colour_name} and {depth_name} are {self.median_gap_s * 1000:.0f} ms apart"
        if not pair_count:
            return [f"{offset}, and the limit is {self.tolerance_s * 1000:.0f} ms. Record synchronised streams."]
        notes = [f"{offset}, so moving objects are misaligned."] if self.median_gap_s > TOLERANCE_RANGE_S[0] else []
        if pair_count < max(self.colour_count, self.depth_count):
            notes.append(
                f"{source}: dropped {self.colour_count - pair_count} of {self.colour_count} images of {colour_name} "
                f"and {self.depth_count - pair_count} of {self.depth_count} of {depth_name}, "
                f"which have no partner within {self.tolerance_s * 1000:.0f} ms."
            )
        return notes


def match_mutual_nearest(times: np.ndarray, other_times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The indices in both arrays of the mutual nearest neighbours, in time order. NaN matches nothing."""
    order, other_order = (
        np.argsort(values, kind="stable")[: np.isfinite(values).sum()] for values in (times, other_times)
    )
    if not len(order) or not len(other_order):
        return order[:0], other_order[:0]
    nearest = _find_nearest(times[order], other_times[other_order])
    is_mutual = _find_nearest(other_times[other_order], times[order])[nearest] == np.arange(len(order))
    return order[is_mutual], other_order[nearest[is_mutual]]


def _find_nearest(times: np.ndarray, reference_times: np.ndarray) -> np.ndarray:
    """For each of `times`, the index of the nearest of the sorted `reference_times`; of equal ones, the first."""
    values, first_indices = np.unique(reference_times, return_index=True)
    return first_indices[np.searchsorted((values[1:] + values[:-1]) / 2, times)]


def match_streams(colour_times_s: np.ndarray, depth_times_s: np.ndarray) -> TimeMatches:
    """Mutual nearest neighbours within twice their median gap, which is clipped to `TOLERANCE_RANGE_S`."""
    colour, depth = match_mutual_nearest(colour_times_s, depth_times_s)
    gaps_s = np.abs(colour_times_s[colour] - depth_times_s[depth])
    median_gap_s = float(np.median(gaps_s)) if len(gaps_s) else np.inf
    tolerance_s = float(np.clip(2 * median_gap_s, *TOLERANCE_RANGE_S))
    is_close = gaps_s <= tolerance_s
    counts = (len(colour_times_s), len(depth_times_s))
    return TimeMatches(colour[is_close], depth[is_close], tolerance_s, median_gap_s, *counts)
