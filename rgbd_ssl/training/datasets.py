"""Opening the frames that a script trains on."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rgbd_ssl.config.fields import MULTIPLE, NEVER_RESOLVED, RESUMABLE
from rgbd_ssl.console import logger
from rgbd_ssl.data import Frame, FrameDataset
from rgbd_ssl.data.cache import DownscaledDataset, cache_dataset, get_default_cache_directory
from rgbd_ssl.data.frame import DatasetInfo
from rgbd_ssl.data.readers.registry import DatasetPaths, Selection, list_paths, open_dataset
from rgbd_ssl.data.readers.split_selection import SplitNotFoundError
from rgbd_ssl.data.split_names import SCORED_SPLITS
from rgbd_ssl.data.subsampling import find_distinct_frames, find_sparse_labels, limit_frame_rate, parse_subsampling
from rgbd_ssl.encoders import Encoder, EncoderSettings
from rgbd_ssl.encoders.loading import is_export
from rgbd_ssl.encoders.provenance import record_depth_provenance
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import is_hub_id
from rgbd_ssl.geometry.cameras import compute_field_of_view_deg
from rgbd_ssl.training.inputs_record import hash_weights


@dataclass(frozen=True)
class DataSettings:
    """The training dataset."""

    path: list[str] | str | None = field(default=None, metadata=MULTIPLE)
    """One or more datasets: a recording, a directory, a manifest, a parquet file or a Hub id. By default, generated
    scenes."""
    split: str | None = None
    """The training split. By default train, or else every frame outside val and test. all is every frame."""
    depth_unit: str | float | None = None
    """mm, cm, m, sun, relative, or stored units per metre."""
    cameras: list[str] | str | None = field(default=None, metadata=MULTIPLE | NEVER_RESOLVED)
    """The cameras or topics to read. By default every camera."""
    subsample: int | str | None = field(default=None, metadata=NEVER_RESOLVED)
    """Subsample the training frames: an interval (0.5s), a rate (2hz), a frame count (500), a fraction (1/10), or all.
    By default pretraining skips the near-duplicate frames of videos."""
    intrinsics: str | None = field(default=None, metadata=NEVER_RESOLVED)
    """A calibration file, a directory of them, or fx,fy,cx,cy. By default the dataset's own calibration."""
    assume_registered: bool = False
    """Use depth as it is stored: neither register it to colour nor check that their edges meet."""
    streaming: bool = False
    """Stream a Hugging Face dataset instead of downloading it first. Needs train.steps."""
    short_side: int = 512
    """Larger frames are downscaled to this short side, in pixels, before any crop."""
    cache: bool = field(default=True, metadata=RESUMABLE)
    """Decode the frames once into a memory-mapped cache."""
    cache_dir: str | None = field(default=None, metadata=RESUMABLE)
    """The cache's directory. By default rgbd-ssl in the user's cache directory."""
    on_device: bool | None = field(default=None, metadata=RESUMABLE)
    """In pretraining, keep the frames in the training device's memory and crop them there, without data workers. By
    default on a GPU, if they fit a quarter of its free memory."""
    max_unreadable: float = field(default=0.02, metadata=RESUMABLE)
    """The fraction of frames that may fail to decode before the run stops. One frame is always tolerated."""

    def __post_init__(self) -> None:
        require(self.short_side >= 8, f"data.short_side must be at least 8, got {self.short_side}.")
        has_empty_path = self.path is not None and not (self.path and all(list_paths(self.path)))
        require(not has_empty_path, "data.path is empty. Give a directory, or omit it for generated scenes.")
        parse_subsampling(self.subsample)
        for name in ("cameras", "subsample", "intrinsics"):
            is_applicable = getattr(self, name) is None or (self.path and not self.streaming)
            require(is_applicable, f"data.{name} needs data.path, without data.streaming.")

    def get_cache_directory(self) -> Path | None:
        return Path(self.cache_dir or get_default_cache_directory()).expanduser() if self.cache else None

    def get_selection(self) -> Selection:
        """The keywords of `open_dataset` that apply to every split."""
        return {"cameras": self.cameras, "intrinsics": self.intrinsics, "assume_registered": self.assume_registered}

    def open_split(self, path: DatasetPaths, split: str | None) -> FrameDataset:
        """Training frames of `path`, with these settings' unit, cameras, calibration and subsampling."""
        return open_dataset(path, split, self.depth_unit, **(self.get_selection() | {"subsample": self.subsample}))


def _resolve_dataset_path(path: str) -> str:
    local_path = Path(path).expanduser()
    return str(local_path.resolve()) if not is_hub_id(path) and local_path.exists() else path


def open_training_split[Source](
    settings: DataSettings, open_split: Callable[[Any, str | None], Source]
) -> tuple[Source, DataSettings]:
    """The training frames, and `settings` with an absolute path and the split that was opened."""
    assert settings.path
    paths = [_resolve_dataset_path(str(path)) for path in list_paths(settings.path)]
    path = paths[0] if len(paths) == 1 else paths
    split = settings.split or "train"
    try:
        return open_split(path, split), replace(settings, path=path, split=split)
    except SplitNotFoundError:
        if settings.split not in (None, "all"):
            raise
    if not settings.split:
        for scored_split in SCORED_SPLITS:
            with suppress(SplitNotFoundError):
                open_split(path, scored_split)
                raise InputError(f"{path} has only val or test frames. Pass --data.split all to train on them.")
    return open_split(path, None), replace(settings, path=path)


def prepare_training_frames(
    frames: FrameDataset, settings: DataSettings, short_side: int = 0, cache_name: str = ""
) -> FrameDataset:
    """`frames` downscaled to `short_side`, by default `settings.short_side`, and cached if `settings.cache`."""
    short_side = short_side or settings.short_side
    cache_directory = settings.get_cache_directory()
    if cache_directory is None:
        return DownscaledDataset(frames, short_side)
    return cache_dataset(frames, short_side, cache_directory, cache_name)


def prepare_distinct_frames(frames: FrameDataset, settings: DataSettings) -> FrameDataset:
    """As `prepare_training_frames`, without the near duplicates of videos unless `settings.subsample` is set."""
    if settings.subsample is not None:
        return prepare_training_frames(frames, settings)
    prepared_frames = prepare_training_frames(limit_frame_rate(frames), settings)
    # Fine-tuning would score a skipped labelled frame, although its near duplicate was trained on.
    indices = find_distinct_frames(prepared_frames, keep_labelled=len(find_sparse_labels(frames)) > 0)
    if len(indices) < len(frames):
        logger.info(
            f"Skipping {len(frames) - len(indices)} near-duplicate video frames of {len(frames)} "
            "(--data.subsample all keeps them)."
        )
    return prepared_frames if len(indices) == len(prepared_frames) else prepared_frames[indices]


def record_data_statistics(encoder: Encoder, info: DatasetInfo, sample_frames: Sequence[Frame]) -> None:
    """Record the training data's depth unit and median field of view in `encoder.config`."""
    record_depth_provenance(encoder.config, info)
    angles_deg = [compute_field_of_view_deg(frame.resolve_intrinsics(), *frame.size) for frame in sample_frames]
    encoder.config.field_of_view_deg = round(statistics.median(angles_deg), 2)


def describe_starting_encoder(settings: EncoderSettings, encoder: Encoder) -> dict[str, str]:
    """`InputsRecord` metadata. An export's weights can change while its name stays the same, unlike timm's."""
    return {"starting encoder's weights": hash_weights(encoder)} if is_export(settings.name) else {}
