"""Batched segmentation with test-time augmentation (multi-scale, flip) and sliding windows."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce

import torch
import torch.nn.functional as F
from torch import Tensor

from rgbd_ssl.config.fields import RESUMABLE
from rgbd_ssl.console import logger
from rgbd_ssl.data.frame import Frame, FrameDataset
from rgbd_ssl.data.parallel import read_in_parallel, skip_unreadable
from rgbd_ssl.encoders.dropout import select_modalities
from rgbd_ssl.encoders.provenance import check_depth_provenance
from rgbd_ssl.errors import require
from rgbd_ssl.evaluation.inference import batch_by_size, stack_frames
from rgbd_ssl.evaluation.upsampling import upsample_argmax
from rgbd_ssl.segmentation.segmenter import Segmenter

WINDOW_STRIDE_FRACTION = 2 / 3


@dataclass(frozen=True)
class InferenceSettings:
    scales: list[float] = field(default_factory=lambda: [1.0], metadata=RESUMABLE)
    """Multi-scale testing: class probabilities are summed over these scale factors of the model's short side."""
    flip: bool = field(default=False, metadata=RESUMABLE)
    """Flip testing: also add the class probabilities of the horizontally flipped image."""
    sliding: bool = field(default=False, metadata=RESUMABLE)
    """Sliding-window inference: average windows of the training crop size, at a stride of two thirds of a window."""

    def __post_init__(self) -> None:
        require(
            self.scales and all(0.1 <= scale <= 4 for scale in self.scales),
            f"scales must be one or more values in [0.1, 4], got {self.scales}.",
        )


def segment_frames(
    segmenter: Segmenter, frames: FrameDataset, inputs: str, settings: InferenceSettings
) -> Iterator[tuple[Frame, Tensor]]:
    """Yield each readable frame with its (H, W) int16 class indices, on the CPU."""
    if "colour" not in (inputs, segmenter.config.inputs):
        check_depth_provenance(segmenter.config, frames.info)
    flips = (False, True) if settings.flip else (False,)
    readable_frames = skip_unreadable(read_in_parallel(frames.read_frame, len(frames)), frames.info.source)
    rejected_ids: list[str] = []
    for batch in batch_by_size(readable_frames, segmenter.device):
        rgb, depth, intrinsics = stack_frames(batch, segmenter.device, segmenter.get_field_of_view_deg())
        images = select_modalities(inputs, rgb, depth)
        gated_depth, is_rejected = segmenter.gate_depth(*images)
        images = (images[0], gated_depth)
        if is_rejected is not None:
            rejected_ids += itertools.compress((frame.id for frame in batch), is_rejected.tolist())
        view_logits = [
            _compute_view_logits(segmenter, *images, intrinsics, scale_factor, flip, settings.sliding)
            for scale_factor, flip in itertools.product(settings.scales, flips)
        ]
        for index, frame in enumerate(batch):
            if len(view_logits) == 1:
                yield frame, upsample_argmax(view_logits[0][index], frame.size).cpu()
            else:
                upsampled = (F.interpolate(view[index, None], frame.size, mode="bilinear")[0] for view in view_logits)
                probability_sum = reduce(Tensor.add_, (logits.permute(1, 2, 0).softmax(2) for logits in upsampled))
                yield frame, probability_sum.max(2).indices.short().cpu()
    if rejected_ids:
        logger.info(
            f"Depth disagreed with colour, and was ignored, in {len(rejected_ids)} frames such as {rejected_ids[0]}."
        )


@torch.no_grad()
def _compute_view_logits(
    segmenter: Segmenter,
    rgb: Tensor | None,
    depth: Tensor | None,
    intrinsics: Tensor,
    scale_factor: float,
    flip: bool,
    sliding: bool,
) -> Tensor:
    """(B, classes, h, w) logits of one test-time view, in the unflipped orientation."""
    rgb, depth, intrinsics = segmenter.prepare_inputs(rgb, depth, intrinsics, scale_factor)
    size = next(image for image in (rgb, depth) if image is not None).shape[2:]
    if flip:
        rgb, depth = (None if image is None else image.flip(3) for image in (rgb, depth))
        intrinsics = intrinsics.clone()
        intrinsics[:, 0, 2] = size[1] - 1 - intrinsics[:, 0, 2]
    if sliding:
        logits = _average_window_logits(segmenter, rgb, depth, intrinsics, size)
    else:
        logits = segmenter.run_network(rgb, depth, intrinsics)
    return logits.flip(3) if flip else logits


def compute_window_starts(length: int, window_length: int) -> list[int]:
    """Pixel offsets of the sliding windows along one axis. The last window ends at `length`."""
    stride = max(1, int(window_length * WINDOW_STRIDE_FRACTION))
    return [*range(0, length - window_length, stride), length - window_length]


def _average_window_logits(
    segmenter: Segmenter, rgb: Tensor | None, depth: Tensor | None, intrinsics: Tensor, size: torch.Size
) -> Tensor:
    """(B, classes, *size): each pixel's mean logits over the windows that contain it."""
    height, width = (
        min(length, window_length or length)
        for length, window_length in zip(size, segmenter.config.window, strict=True)
    )
    logit_sums = intrinsics.new_zeros(len(intrinsics), len(segmenter.config.class_names), *size)
    window_counts = intrinsics.new_zeros(size)
    for top, left in itertools.product(compute_window_starts(size[0], height), compute_window_starts(size[1], width)):
        window = (..., slice(top, top + height), slice(left, left + width))
        rgb_crop, depth_crop = (None if image is None else image[window] for image in (rgb, depth))
        crop_intrinsics = intrinsics - intrinsics.new_tensor([[0, 0, left], [0, 0, top], [0, 0, 0]])
        logits = segmenter.run_network(rgb_crop, depth_crop, crop_intrinsics)
        logit_sums[window] += F.interpolate(logits, (height, width), mode="bilinear")
        window_counts[window] += 1
    return logit_sums / window_counts
