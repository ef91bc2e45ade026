"""The frames that a run trains on, and those it is evaluated on."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
from torch import Tensor

from rgbd_ssl.console import logger
from rgbd_ssl.data import Frame, FrameDataset
from rgbd_ssl.data.decoders.units import parse_unit
from rgbd_ssl.data.identity import DIGEST_COLUMNS, NO_DIGEST, DigestIndex, compute_frame_digest, read_digests
from rgbd_ssl.data.readers.table_dataset import FrameStream
from rgbd_ssl.data.readers.tables import is_table
from rgbd_ssl.data.splits import MIN_HELD_OUT
from rgbd_ssl.data.summary import describe_depth, describe_unused_files
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.encoders.provenance import check_depth_provenance, check_depth_unit
from rgbd_ssl.errors import require
from rgbd_ssl.pretraining.settings import PretrainSettings, resolve_diagnostic_fraction
from rgbd_ssl.scenes.dataset import generate_demo_scenes
from rgbd_ssl.training.datasets import (
    DataSettings,
    describe_starting_encoder,
    open_training_split,
    prepare_distinct_frames,
    record_data_statistics,
)
from rgbd_ssl.training.inputs_record import InputsRecord
from rgbd_ssl.training.validation import (
    DEFAULT_HELD_OUT_FRACTION,
    MIN_FRAMES_FOR_HOLD_OUT,
    count_held_out_frames,
    open_validation_frames,
    partition_frames,
)

MAX_DIAGNOSTIC_FRAMES = 64
MIN_PROBE_FRAMES = 2
TRAINING_FRAMES = "training frames"


@dataclass
class PretrainingData:
    settings: DataSettings
    """With the path and the split resolved."""
    train: FrameDataset | FrameStream
    digests: Tensor | None
    """Of the training frames; None for a stream."""
    sample: list[Frame]
    """A few training frames, for the field of view and the aspect ratio."""
    held_out: FrameDataset
    """The frames of the diagnostics; the training frames if none can be held out."""
    held_out_description: str
    probe_frames: tuple[FrameDataset, FrameDataset] | None = None
    """Labelled frames to fit the linear probe on, and to score it on."""
    check_frame: Callable[[Frame], None] | None = None
    """Rejects a streamed frame that is also a validation frame."""
    start_metadata: dict[str, str] = field(default_factory=dict)

    @property
    def frame_count(self) -> int | None:
        return len(self.train) if isinstance(self.train, FrameDataset) else None

    @property
    def inputs(self) -> InputsRecord:
        """Without the labels, which pretraining does not read."""
        return InputsRecord(None if self.digests is None else self.digests[:, :3], self.start_metadata)


def open_pretraining_data(settings: PretrainSettings, encoder: Encoder) -> PretrainingData:
    """Open and partition the frames, and record their depth unit and camera in `encoder.config`."""
    data = _open_frames(settings, encoder.trained_frames)
    check_depth_unit(encoder.config, data.train.info, "--data.depth_unit")
    record_data_statistics(encoder, data.train.info, data.sample)
    check_depth_provenance(encoder.config, data.held_out.info, "--eval.depth_unit")
    return replace(data, start_metadata=describe_starting_encoder(settings.encoder, encoder))


def _open_frames(settings: PretrainSettings, pretrained_frames: Tensor | None) -> PretrainingData:
    data = settings.data
    val = open_validation_frames(data, settings.eval)
    if data.streaming:
        return _open_stream(settings, val)
    if data.path is None:
        require(not data.split, f"data.split {data.split} needs data.path.")
        frames, generated_val = generate_demo_scenes()
        val = val or generated_val
    else:
        frames, data = open_training_split(data, data.open_split)
    sample = _sample_and_log_frames(frames, str(len(frames)))
    prepared_frames = prepare_distinct_frames(frames, data)
    digests = read_digests(prepared_frames)
    held_out_count = count_diagnostic_frames(len(prepared_frames), resolve_diagnostic_fraction(settings))
    labelled_indices = _find_partial_labels(digests)
    held_out_candidates = None
    if held_out_count and len(labelled_indices) >= MIN_FRAMES_FOR_HOLD_OUT:
        # Fine-tuning scores only the labelled frames that pretraining has not trained on.
        fraction = settings.eval.held_out or DEFAULT_HELD_OUT_FRACTION
        held_out_count = max(MIN_PROBE_FRAMES, count_held_out_frames(len(labelled_indices), fraction))
        held_out_candidates = labelled_indices
    partition = partition_frames(
        prepared_frames,
        digests,
        val,
        held_out_count,
        pretrained_frames,
        settings.eval.include_pretrained,
        labelled_indices=held_out_candidates,
    )
    train = prepared_frames[partition.train_indices]
    digests = digests[partition.train_indices]
    if partition.scored is None:
        return PretrainingData(data, train, digests, sample, train, TRAINING_FRAMES)
    probe_frames = None
    if len(fitted_indices := np.intersect1d(labelled_indices, partition.train_indices)):
        probe_frames = _select_probe_frames(prepared_frames[fitted_indices], partition.scored)
    elif val:
        probe_frames = _select_probe_frames(frames if _has_labels(sample) else None, partition.scored)
    return PretrainingData(data, train, digests, sample, partition.scored, partition.description, probe_frames)


def _open_stream(settings: PretrainSettings, val: FrameDataset | None) -> PretrainingData:
    data = settings.data
    require(
        isinstance(data.path, str) and is_table(data.path),
        f"data.streaming is for Hugging Face datasets and parquet files, and data.path is {data.path}.",
    )
    held_out_count = MAX_DIAGNOSTIC_FRAMES // 2 if resolve_diagnostic_fraction(settings) and not val else 0
    stream, data = open_training_split(
        data, partial(FrameStream, unit=parse_unit(data.depth_unit), held_out=held_out_count)
    )
    sample = _sample_and_log_frames(stream.head, "Streaming")
    if not val:
        description = "held-out frames" if stream.held_out else TRAINING_FRAMES
        return PretrainingData(data, stream, None, sample, stream.head, description)
    check_frame = partial(_check_streamed_frame, DigestIndex(read_digests(val)))
    probe_frames = _select_probe_frames(None, val)
    return PretrainingData(data, stream, None, sample, val, "validation frames", probe_frames, check_frame)


def _check_streamed_frame(validation_index: DigestIndex, frame: Frame) -> None:
    require(
        not validation_index.find_copies(compute_frame_digest(frame)[None]).any(),
        f"The training frame {frame.id} is also a validation frame. Set data.split and eval.split to disjoint splits.",
    )


def _sample_and_log_frames(frames: FrameDataset, count_label: str) -> list[Frame]:
    sample = list(frames.subsample_frames(8).iter_readable())
    logger.info(f"{count_label} frames from {frames.info.source}: {describe_depth(frames.info, sample)}.")
    if unused_files := describe_unused_files(frames.info):
        logger.info(unused_files)
    return sample


def _find_partial_labels(digests: Tensor) -> np.ndarray:
    """The indices of the labelled frames, or none if every readable frame has labels."""
    is_present = (digests != NO_DIGEST).numpy()
    is_labelled = is_present[:, DIGEST_COLUMNS.index("labels")]
    return np.flatnonzero(is_labelled & (is_labelled.sum() < is_present[:, 0].sum()))


def _has_labels(sample: list[Frame]) -> bool:
    return all(frame.labels is not None for frame in sample)


def _select_probe_frames(train: FrameDataset | None, val: FrameDataset) -> tuple[FrameDataset, FrameDataset] | None:
    """`train` is None when the training frames have no labels."""
    val = val.select_labelled()
    if len(val) < MIN_PROBE_FRAMES or not _has_labels(list(val.subsample_frames(2).iter_readable())):
        return None
    if train:
        return train, val
    logger.info("The training frames have no labels, so the probe is fitted on half of the validation frames.")
    return val[: len(val) // 2], val[len(val) // 2 :]


def count_diagnostic_frames(frame_count: int, fraction: float) -> int:
    """How many of `frame_count` frames to hold out for the diagnostics."""
    if not fraction or frame_count < 4 * MIN_HELD_OUT:
        return 0
    return min(MAX_DIAGNOSTIC_FRAMES, max(MIN_HELD_OUT, round(fraction * frame_count)))
