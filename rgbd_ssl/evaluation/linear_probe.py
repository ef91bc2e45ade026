"""Linear probing: semantic segmentation with a linear head on a frozen encoder's final feature map."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from rgbd_ssl.augment.depth import add_depth_holes
from rgbd_ssl.data import Frame, FrameDataset
from rgbd_ssl.data.classes import IGNORED, Classes, LabelSettings, collect_label_statistics, resolve_classes
from rgbd_ssl.data.parallel import read_in_parallel, skip_unreadable
from rgbd_ssl.data.summary import describe_missing_labels
from rgbd_ssl.devices.collectives import ALL_WORK, WorkShard
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.encoders.dropout import INPUTS
from rgbd_ssl.errors import require
from rgbd_ssl.evaluation.inference import batch_by_size, encode_frames, get_evaluation_size, use_eval_mode
from rgbd_ssl.evaluation.linear_head import LinearHead, fit_linear_head
from rgbd_ssl.evaluation.metrics import ConfusionMatrix
from rgbd_ssl.evaluation.upsampling import upsample_argmax
from rgbd_ssl.geometry.resize import get_nearest_indices

WITH_HOLES = "both with holes"
HOLE_FRACTION = 0.25
MAX_PROBE_CLASSES = 1024


@dataclass(frozen=True)
class ProbeSettings:
    """The linear probe."""

    fit_frames: int = 400
    """At most this many training frames, evenly spaced, fit the head."""
    score_frames: int = 1000
    """At most this many validation frames are scored."""
    side: int = 0
    """The input's short side in pixels. 0 is 12 patches for a ViT (168 for DINOv2), and otherwise 224."""

    def __post_init__(self) -> None:
        require(self.fit_frames > 0, f"probe.fit_frames must be positive, got {self.fit_frames}.")
        require(self.score_frames > 0, f"probe.score_frames must be positive, got {self.score_frames}.")
        require(self.side >= 0, f"probe.side must be at least 0, got {self.side}.")


class ProbeResult(NamedTuple):
    scores: dict[str, float]
    """mIoU in percent at label resolution, by input."""
    frame_count: int
    chance: float
    """The mIoU of guessing."""


def run_linear_probe(
    encoder: Encoder,
    train: FrameDataset,
    val: FrameDataset,
    settings: ProbeSettings,
    inputs: Sequence[str] = INPUTS,
    work_shard: WorkShard = ALL_WORK,
) -> ProbeResult:
    """Fit and score a separate head for each of `inputs`.

    "both" also yields `WITH_HOLES`: the same head, scored with `HOLE_FRACTION` of the depth invalidated.
    """
    train = train.subsample_frames(settings.fit_frames)
    val = val.subsample_frames(settings.score_frames)
    statistics = [collect_label_statistics(train), collect_label_statistics(val)]
    classes = resolve_classes(train.info, statistics, LabelSettings())
    classes.check_names(val.info)
    for frames, split_statistics in zip((train, val), statistics, strict=True):
        require(
            len(split_statistics.labelled_indices), f"The probe needs labels. {describe_missing_labels(frames.info)}"
        )
    require(
        len(classes.names) <= MAX_PROBE_CLASSES,
        f"The probe supports at most {MAX_PROBE_CLASSES} classes, got {len(classes.names)} in {train.info.source}.",
    )
    with use_eval_mode(encoder):
        heads = _fit_heads(encoder, train, classes, settings.side, inputs, work_shard)
        if "both" in heads:
            heads[WITH_HOLES] = heads["both"]
        return _score_heads(encoder, val, classes, settings.side, heads, work_shard)


def _fit_heads(
    encoder: Encoder,
    frames: FrameDataset,
    classes: Classes,
    short_side: int,
    inputs: Sequence[str],
    work_shard: WorkShard,
) -> dict[str, LinearHead]:
    features: dict[str, list[Tensor]] = {name: [] for name in inputs}
    class_fractions = []
    for batch, resized_batch in _iter_labelled_batches(
        encoder, frames[work_shard.select_part(len(frames))], short_side
    ):
        for name in inputs:
            feature_maps = encode_frames(encoder, resized_batch, name).final
            features[name].append(feature_maps.permute(0, 2, 3, 1).flatten(0, 2))
        for frame in batch:
            labels = classes.encode_labels(frame).to(encoder.device)
            class_fractions.append(compute_class_fractions(labels, feature_maps.shape[2:], len(classes.names)))

    def gather_rows(rows: list[Tensor]) -> Tensor:
        if work_shard.process_count > 1:
            rows = [row for part in work_shard.gather_parts([row.cpu() for row in rows]) for row in part]
        return torch.cat(rows).to(encoder.device)

    targets = gather_rows(class_fractions)
    require(targets.any(), f"Every label in {frames.info.source} is {classes.describe_ignored()}, which is ignored.")
    return {name: fit_linear_head(gather_rows(features.pop(name)), targets) for name in inputs}


def _score_heads(
    encoder: Encoder,
    frames: FrameDataset,
    classes: Classes,
    short_side: int,
    heads: dict[str, LinearHead],
    work_shard: WorkShard,
) -> ProbeResult:
    """`WITH_HOLES` must be last in `heads`, because it modifies each batch's depth."""
    matrices = {name: ConfusionMatrix(len(classes.names), IGNORED) for name in heads}
    all_values = torch.rand(len(frames), 1, 2, generator=torch.Generator().manual_seed(0))
    hole_values = iter(all_values[work_shard.select_part(len(frames))])
    frame_count = 0
    for batch, resized_batch in _iter_labelled_batches(
        encoder, frames[work_shard.select_part(len(frames))], short_side
    ):
        frame_count += len(batch)
        for name, head in heads.items():
            if name == WITH_HOLES:
                for frame in resized_batch:
                    frame.depth = add_depth_holes(frame.depth[None], HOLE_FRACTION, next(hole_values))[0]
            feature_maps = encode_frames(encoder, resized_batch, "both" if name == WITH_HOLES else name).final
            for frame, feature_map in zip(batch, feature_maps, strict=True):
                labels = classes.encode_labels(frame).to(encoder.device)
                matrices[name].add_predictions(_predict_classes(head, feature_map, labels.shape), labels)
    frame_count = sum(work_shard.gather_parts(frame_count))
    for matrix in matrices.values():
        matrix.sum_over_processes(work_shard)
    scores = {name: matrix.compute_mean_iou() for name, matrix in matrices.items()}
    return ProbeResult(scores, frame_count, next(iter(matrices.values())).compute_chance_iou())


def _iter_labelled_batches(
    encoder: Encoder, frames: FrameDataset, short_side: int
) -> Iterator[tuple[list[Frame], list[Frame]]]:
    """Yield each batch of labelled frames at its original size and at the encoder's input size."""
    if not frames:
        return
    readable_frames = skip_unreadable(read_in_parallel(frames.read_frame, len(frames)), frames.info.source)
    labelled_frames = (frame for frame in readable_frames if frame.labels is not None)
    for batch in batch_by_size(labelled_frames, encoder.device):
        size = get_evaluation_size(encoder, batch[0], short_side)
        yield batch, [replace(frame, labels=None).resize_frame(size) for frame in batch]


def compute_class_fractions(labels: Tensor, grid_size: Sequence[int], class_count: int) -> Tensor:
    """(cells, class_count): the fraction of each cell's pixels in each class, for (H, W) class indices."""
    rows, columns = (
        torch.from_numpy(get_nearest_indices(grid_length, label_length)).to(labels.device)
        for grid_length, label_length in zip(grid_size, labels.shape, strict=True)
    )
    cell_count = grid_size[0] * grid_size[1]
    bin_indices = (rows[:, None] * grid_size[1] + columns) * class_count + labels
    counts = bin_indices[labels != IGNORED].bincount(minlength=cell_count * class_count)
    return counts.view(cell_count, class_count) * (cell_count / labels.numel())


def _predict_classes(head: LinearHead, feature_map: Tensor, size: Sequence[int]) -> Tensor:
    """Class indices at `size` from a (C, h, w) feature map."""
    # Absent classes have a logit of -inf, which interpolation would turn into NaN.
    logits = head(feature_map.permute(1, 2, 0)).clamp(min=-1e9)
    return upsample_argmax(logits.permute(2, 0, 1), size)
