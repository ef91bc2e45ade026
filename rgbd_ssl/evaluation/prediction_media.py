"""The overlay videos and point clouds that `predict` writes, with limits that do not grow with the dataset."""

import heapq
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rgbd_ssl.console import logger
from rgbd_ssl.data.frame import FrameDataset
from rgbd_ssl.errors import InputError, import_extra
from rgbd_ssl.evaluation.frame_prediction import FramePrediction
from rgbd_ssl.evaluation.prediction_directory import POINT_CLOUDS_DIRECTORY, VIDEOS_DIRECTORY, reserve_frame_path
from rgbd_ssl.visualisation.video import DEFAULT_FRAME_RATE, VideoWriter

VIDEO_SHORT_SIDE = 480
UNNAMED_RECORDING = "frames"
PLAYBACK_RATE_RANGE = (1, 60)
MAX_TIMESTAMP_COUNT = 100
MAX_OPEN_VIDEOS = 16
"""Each encoder holds tens of megabytes, and a shuffled dataset interleaves all its recordings."""
MAX_POINT_COUNT = 1_000_000


@dataclass(frozen=True)
class MediaSettings:
    """Limits for the whole dataset, whose frames are subsampled evenly. 0 disables an output."""

    video_frame_count: int = 0
    point_cloud_count: int = 0

    @property
    def entry_names(self) -> list[str]:
        counts = {VIDEOS_DIRECTORY: self.video_frame_count, POINT_CLOUDS_DIRECTORY: self.point_cloud_count}
        return [name for name, count in counts.items() if count]


NO_MEDIA = MediaSettings()


class VideoPlan(NamedTuple):
    recording: str
    indices: list[int]
    """The dataset indices of the video's frames."""
    frame_rate: float | None
    """The recording's own frames per second; None without timestamps."""


def select_evenly(total_count: int, max_count: int) -> list[int]:
    return np.linspace(0, total_count - 1, min(max_count, total_count)).round().astype(int).tolist()


def plan_videos(frames: FrameDataset, max_frame_count: int) -> list[VideoPlan]:
    """One video for each recording that gets at least two of the `max_frame_count` frames."""
    indices_by_recording = defaultdict(list)
    for index in range(len(frames)):
        indices_by_recording[frames.get_recording(index)].append(index)
    ordered_indices = [index for indices in indices_by_recording.values() for index in indices]
    selected_indices = {ordered_indices[offset] for offset in select_evenly(len(frames), max_frame_count)}
    plans = []
    for recording, indices in indices_by_recording.items():
        video_indices = [index for index in indices if index in selected_indices]
        if len(video_indices) > 1:
            plans.append(VideoPlan(recording, video_indices, _measure_frame_rate(frames, indices)))
    return _limit_open_videos(plans)


def _measure_frame_rate(frames: FrameDataset, indices: list[int]) -> float | None:
    """From the median interval, which dropped frames do not change."""
    times_s = [time_s for time_s in map(frames.get_timestamp, indices[:MAX_TIMESTAMP_COUNT]) if time_s is not None]
    interval_s = float(np.median(np.diff(times_s))) if len(times_s) > 1 else 0.0
    return 1 / interval_s if interval_s > 0 else None


def _limit_open_videos(plans: list[VideoPlan]) -> list[VideoPlan]:
    accepted_plans = []
    end_indices: list[int] = []
    for plan in sorted(plans, key=lambda plan: plan.indices[0]):
        while end_indices and end_indices[0] < plan.indices[0]:
            heapq.heappop(end_indices)
        if len(end_indices) < MAX_OPEN_VIDEOS:
            heapq.heappush(end_indices, plan.indices[-1])
            accepted_plans.append(plan)
    if len(accepted_plans) < len(plans):
        logger.warning(
            f"{len(plans) - len(accepted_plans)} recordings get no video, because the frames of more than "
            f"{MAX_OPEN_VIDEOS} recordings are interleaved. Sort the dataset by recording."
        )
    return accepted_plans


class MediaWriter(ExitStack):
    """A context manager that takes the predictions for `frames` in order, and writes the selected ones."""

    def __init__(self, directory: Path, frames: FrameDataset, settings: MediaSettings) -> None:
        super().__init__()
        self.directory = directory
        self.frames = frames
        self.settings = settings
        self.plans = plan_videos(frames, settings.video_frame_count) if settings.video_frame_count else []
        try:
            if self.plans:
                import_extra("av", "video")
            elif len(frames) > settings.video_frame_count > 0:
                logger.info(f"No recording has 2 of the {settings.video_frame_count} --video-frames, so no video.")
        except InputError as error:
            logger.warning(f"No overlay video is written. {error}")
            self.plans = []
        # Frames are identified by id, because unreadable ones have no prediction.
        self.plans_by_id = {frames.get_frame_id(index): plan for plan in self.plans for index in plan.indices}
        self.point_cloud_ids = set(map(frames.get_frame_id, select_evenly(len(frames), settings.point_cloud_count)))
        self.open_videos: dict[str, tuple[VideoWriter, ExitStack]] = {}
        self.video_count = 0
        self.video_frame_count = 0
        self.point_cloud_count = 0
        self.has_assumed_intrinsics = False

    def write_prediction(self, prediction: FramePrediction) -> None:
        frame = prediction.frame
        if plan := self.plans_by_id.get(frame.id):
            self._write_video_frame(prediction, plan)
        if frame.id in self.point_cloud_ids and frame.depth.any():
            cloud = prediction.create_point_cloud(MAX_POINT_COUNT)
            cloud.metadata |= {"depth_kind": self.frames.info.depth_kind, "depth_unit": self.frames.info.unit_source}
            cloud.save_ply(reserve_frame_path(self.directory / POINT_CLOUDS_DIRECTORY, frame.id, ".ply"))
            self.point_cloud_count += 1
            self.has_assumed_intrinsics |= frame.intrinsics is None

    def _write_video_frame(self, prediction: FramePrediction, plan: VideoPlan) -> None:
        if plan.recording not in self.open_videos:
            path = reserve_frame_path(self.directory / VIDEOS_DIRECTORY, plan.recording or UNNAMED_RECORDING, ".mp4")
            frame_rate = float(np.clip(plan.frame_rate or DEFAULT_FRAME_RATE, *PLAYBACK_RATE_RANGE))
            video_stack = self.enter_context(ExitStack())
            self.open_videos[plan.recording] = video_stack.enter_context(VideoWriter(path, frame_rate)), video_stack
            self.video_count += 1
        video, video_stack = self.open_videos[plan.recording]
        video.write_image(prediction.draw_overlay(VIDEO_SHORT_SIDE))
        self.video_frame_count += 1
        if prediction.frame.id == self.frames.get_frame_id(plan.indices[-1]):
            video_stack.close()
            del self.open_videos[plan.recording]

    def log_summary(self) -> None:
        frame_count = len(self.frames)
        if self.video_count:
            summary = f"{VIDEOS_DIRECTORY}/: {self.video_frame_count} of {frame_count} frames"
            if frame_count > self.settings.video_frame_count:
                summary += ", as a time-lapse; --video-frames raises the limit"
            if any(plan.frame_rate is None for plan in self.plans):
                summary += f". Without timestamps, {DEFAULT_FRAME_RATE:g} frames per second are assumed"
            logger.info(f"{summary}.")
        if self.point_cloud_count:
            summary = f"{POINT_CLOUDS_DIRECTORY}/: {self.point_cloud_count} of {frame_count} frames"
            if frame_count > self.settings.point_cloud_count:
                summary += "; --point-clouds raises the limit"
            if self.has_assumed_intrinsics:
                summary += ". The intrinsics are assumed, so x and y are approximate: pass --intrinsics"
            logger.info(f"{summary}.")
        elif self.point_cloud_ids:
            logger.info("No point cloud is written, because the selected frames have no depth.")
