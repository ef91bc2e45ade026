"""Subsampling frames by time or count, and dropping the near duplicates of videos."""

import posixpath
import re
from collections import defaultdict
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from rgbd_ssl.data.frame import FrameDataset, Subset
from rgbd_ssl.data.parallel import read_in_parallel
from rgbd_ssl.data.readers.timestamps import parse_timestamps
from rgbd_ssl.errors import InputError, UnreadableFileError, require

VIDEO_INTERVAL_S = 0.2
MIN_VIDEO_FRAMES = 256
"""Videos are not subsampled by time below this many frames in all."""
MIN_DISTINCT_FRAMES = 32
THUMBNAIL_SIZE = (32, 24)
COLOUR_THRESHOLD = 8
DEPTH_THRESHOLD = 0.05
MIN_CHANGED_FRACTIONS = (0.01, 0.1)
"""Of a thumbnail's colour and depth pixels. Depth flickers along edges even when nothing moves."""
_SUBSAMPLE = re.compile(
    r"(?P<count>\d{1,12})|1/(?P<stride>\d{1,12})|(?P<value>\d{0,9}\.?\d{1,9}) ?(?P<unit>m?s|hz|fps)"
)


class Subsampling(NamedTuple):
    kind: Literal["count", "stride", "interval"]
    value: float
    """An interval is in seconds."""


def parse_subsampling(subsample: str | int | None) -> Subsampling | None:
    text = str(subsample).strip().lower()
    if subsample is None or text == "all":
        return None
    match = _SUBSAMPLE.fullmatch(text)
    if not match or not (value := float(match["count"] or match["stride"] or match["value"])):
        raise InputError(
            f"Unknown subsample {subsample!r}. Use an interval (0.5s), a rate (2hz), a frame count (500), "
            "a fraction (1/10) or all."
        )
    if match["unit"]:
        return Subsampling("interval", {"s": value, "ms": value / 1000}.get(match["unit"], 1 / value))
    return Subsampling("count" if match["count"] else "stride", value)


def _group_by_recording(frames: FrameDataset) -> list[np.ndarray]:
    indices = defaultdict(list)
    for index in range(len(frames)):
        indices[frames.get_recording(index)].append(index)
    return list(map(np.array, indices.values()))


def _get_stated_times(frames: FrameDataset, indices: np.ndarray) -> np.ndarray:
    """Seconds, or NaN."""
    return np.array([frames.get_timestamp(index) for index in indices.tolist()], np.float64)


def _resolve_times(frames: FrameDataset, indices: np.ndarray) -> np.ndarray:
    """The recording's capture times, or else the timestamps in its file names."""
    times_s = _get_stated_times(frames, indices)
    if np.isfinite(times_s).all():
        return times_s
    names = [re.sub(r"[-_]", " ", posixpath.basename(frames.get_frame_id(index))) for index in indices.tolist()]
    keys = [re.sub(r"\b(\d{10}) (\d{9}|\d{6})\b", r"\1.\2", name) for name in names]
    parsed_times = {key: time_s for times in parse_timestamps(keys).values() for key, time_s in times.items()}
    require(
        parsed_times.keys() >= set(keys),
        f"The frames of {frames.info.source} have no timestamps. Subsample by a count (500) or a fraction (1/10).",
    )
    return np.array([parsed_times[key] for key in keys])


def _select_by_interval(times_s: np.ndarray, interval_s: float) -> np.ndarray:
    """The index of the first frame of each interval. Half a frame period absorbs the jitter of the timestamps."""
    margin_s = min(float(np.median(np.abs(np.diff(times_s)))), interval_s) / 2 if len(times_s) > 1 else 0
    return np.unique((times_s - times_s.min() + margin_s) // interval_s, return_index=True)[1]


def find_sparse_labels(frames: FrameDataset) -> np.ndarray:
    """The indices of the labelled frames, or none if they are at least half of the frames."""
    indices = np.flatnonzero([bool(frames.has_labels(index)) for index in range(len(frames))])
    return indices if len(indices) < len(frames) / 2 else indices[:0]


def subsample_dataset(frames: FrameDataset, subsampling: Subsampling) -> FrameDataset:
    """If only some frames have labels, those are all kept."""
    kind, value = subsampling
    if kind == "count":
        selected = [np.linspace(0, len(frames) - 1, min(int(value), len(frames))).round().astype(np.int64)]
    elif kind == "stride":
        selected = [indices[:: int(value)] for indices in _group_by_recording(frames)]
    else:
        groups = _group_by_recording(frames)
        selected = [indices[_select_by_interval(_resolve_times(frames, indices), value)] for indices in groups]
    subset = Subset(frames, np.union1d(np.concatenate(selected), find_sparse_labels(frames)))
    subset.info = replace(frames.info, source=f"{frames.info.source}, subsampled to {len(subset)} frames")
    return subset


def _list_videos(frames: FrameDataset) -> list[np.ndarray]:
    return [indices for indices in _group_by_recording(frames) if frames.get_timestamp(int(indices[0])) is not None]


def limit_frame_rate(frames: FrameDataset) -> FrameDataset:
    """`frames`, with one frame of each video per `VIDEO_INTERVAL_S`, or more to reach `MIN_VIDEO_FRAMES`."""
    videos = _list_videos(frames)
    if not videos:
        return frames
    video_indices = np.concatenate(videos)
    kept = [indices[_select_by_interval(_get_stated_times(frames, indices), VIDEO_INTERVAL_S)] for indices in videos]
    if sum(map(len, kept)) < MIN_VIDEO_FRAMES:
        kept = [video_indices[:: max(1, len(video_indices) // MIN_VIDEO_FRAMES)]]
    dropped_indices = np.setdiff1d(video_indices, np.concatenate([*kept, find_sparse_labels(frames)]))
    return Subset(frames, np.setdiff1d(np.arange(len(frames)), dropped_indices))


def _read_thumbnails(frames: FrameDataset, index: int) -> tuple[np.ndarray, np.ndarray]:
    import cv2

    frame = frames.read_frame(index)
    colour = cv2.resize(frame.rgb.permute(1, 2, 0).numpy(), THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
    return colour.astype(np.int16), cv2.resize(frame.depth[0].numpy(), THUMBNAIL_SIZE, interpolation=cv2.INTER_NEAREST)


def _is_near_duplicate(thumbnails: tuple[np.ndarray, np.ndarray], reference: tuple[np.ndarray, np.ndarray]) -> bool:
    has_colour_change = np.abs(thumbnails[0] - reference[0]).max(2) > COLOUR_THRESHOLD
    nearer_depth = np.minimum(thumbnails[1], reference[1])
    has_depth_change = (nearer_depth > 0) & (np.abs(thumbnails[1] - reference[1]) > DEPTH_THRESHOLD * nearer_depth)
    return bool(np.less([has_colour_change.mean(), has_depth_change.mean()], MIN_CHANGED_FRACTIONS).all())


def find_distinct_frames(frames: FrameDataset, keep_labelled: bool = False) -> np.ndarray:
    """The indices without the video frames that barely differ from the last one kept, as when the camera is idle."""
    is_kept = np.ones(len(frames), bool)
    for indices in _list_videos(frames):
        reference = None
        results = read_in_parallel(partial(_read_thumbnails, frames[indices]), len(indices))
        for index, thumbnails in zip(indices.tolist(), results, strict=True):
            if isinstance(thumbnails, UnreadableFileError):
                continue
            is_required = keep_labelled and frames.has_labels(index)
            if reference and not is_required and _is_near_duplicate(thumbnails, reference):
                is_kept[index] = False
            else:
                reference = thumbnails
    dropped_indices = np.flatnonzero(~is_kept)
    restored_count = int(np.clip(MIN_DISTINCT_FRAMES - is_kept.sum(), 0, len(dropped_indices)))
    is_kept[dropped_indices[np.linspace(0, len(dropped_indices) - 1, restored_count).round().astype(int)]] = True
    return np.flatnonzero(is_kept)
