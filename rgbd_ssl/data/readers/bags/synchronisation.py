"""Pairing the messages of a colour and a depth topic by header stamp."""

from itertools import batched

import numpy as np

from rgbd_ssl.console import create_progress_bar, logger
from rgbd_ssl.data.readers.bags.bag import Bag, Topic
from rgbd_ssl.data.readers.timestamps import match_streams

MAX_SCANNED_BYTES = 256_000_000
"""A stamp in a compressed chunk costs its decompression. In larger bags, stamps are estimated from the index."""
LATENCY_SAMPLE_COUNT = 32
MAX_JITTER_FRAMES = 0.25
MAX_VERIFIED_MESSAGES = 256
VERIFIED_WINDOW_S = 0.05


def read_header_times(bag: Bag, colour: Topic, depth: Topic) -> tuple[np.ndarray, np.ndarray, bool]:
    """Both topics' header stamps in seconds, and whether some are estimates. An unreadable stamp is NaN."""
    if bag.compressed_size > MAX_SCANNED_BYTES:
        colour_times = _estimate_times(colour)
        depth_times = _estimate_times(depth)
        if colour_times is not None and depth_times is not None:
            _verify_unmatched(colour, depth, colour_times, depth_times)
            return colour_times, depth_times, True
        logger.info(f"Decompressing {bag.path} for its header stamps, since its log times are irregular.")
    # Both topics advance together, so that a chunk is still cached when the second one needs it.
    log_times = np.concatenate([colour.entries[:, 0], depth.entries[:, 0]])
    times = np.zeros(len(log_times))
    batch_size = 8 if bag.compressed_size else 256
    batches = batched(log_times.argsort(kind="stable"), batch_size)
    for batch in create_progress_bar(batches, total=-(-len(times) // batch_size), leave=False, delay=2):
        indices = np.array(batch)
        colour_indices = indices[indices < len(colour)]
        depth_indices = indices[indices >= len(colour)]
        times[colour_indices] = read_times(colour, colour_indices)
        times[depth_indices] = read_times(depth, depth_indices - len(colour))
    return times[: len(colour)], times[len(colour) :], False


def read_times(topic: Topic, indices: np.ndarray) -> np.ndarray:
    stamps = np.array(topic.read_stamps(indices), np.int64)
    return np.where(stamps < 0, np.nan, stamps / 1e9)


def get_log_times(topic: Topic) -> np.ndarray:
    return topic.entries[:, 0] / 1e9


def _estimate_times(topic: Topic) -> np.ndarray | None:
    """The log times less the latency of sampled messages, or None if that latency varies too much."""
    if len(topic) <= LATENCY_SAMPLE_COUNT:
        return read_times(topic, np.arange(len(topic)))
    log_times = get_log_times(topic)
    # The first messages were often queued before the recorder subscribed.
    indices = np.linspace(len(topic) // 100, len(topic) - 1, LATENCY_SAMPLE_COUNT).astype(int)
    latencies = log_times[indices] - read_times(topic, indices)
    if not np.abs(np.diff(latencies)).max() <= MAX_JITTER_FRAMES * np.median(np.diff(log_times)):
        return None
    return log_times - np.interp(log_times, log_times[indices], latencies)


def _verify_unmatched(colour: Topic, depth: Topic, colour_times: np.ndarray, depth_times: np.ndarray) -> None:
    """Replace in place the estimates around messages without a partner, which may only have been logged late."""
    streams = [(colour, colour_times, np.zeros(len(colour), bool)), (depth, depth_times, np.zeros(len(depth), bool))]
    has_changed = True
    while has_changed:
        has_changed = False
        matches = match_streams(colour_times, depth_times)
        unmatched_times = np.append(np.delete(colour_times, matches.colour), np.delete(depth_times, matches.depth))
        window_starts = np.sort(unmatched_times) - VERIFIED_WINDOW_S
        for topic, times, is_verified in streams:
            is_near = window_starts.searchsorted(times) > window_starts.searchsorted(times - 2 * VERIFIED_WINDOW_S)
            indices = np.flatnonzero(is_near & ~is_verified)[: MAX_VERIFIED_MESSAGES - is_verified.sum()]
            times[indices] = read_times(topic, indices)
            is_verified[indices] = True
            has_changed |= bool(len(indices))


def find_nearest_message(topic: Topic, index: int, time_s: float) -> tuple[int, float]:
    """The message near `index` whose header stamp is closest to `time_s`, and their difference in seconds."""

    def read_gap(message_index: int) -> float:
        return float(read_times(topic, np.array([message_index]))[0]) - time_s

    gap_s = read_gap(index)
    step = -1 if gap_s > 0 else 1
    while 0 <= index + step < len(topic) and abs(next_gap_s := read_gap(index + step)) < abs(gap_s):
        index += step
        gap_s = next_gap_s
    return index, abs(gap_s)
