"""Linear classifiers on frozen features: the pyramid head's initial classifier, and a self-training teacher."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from rgbd_ssl.data import Frame
from rgbd_ssl.data.parallel import read_in_parallel, skip_unreadable
from rgbd_ssl.encoders import Encoder
from rgbd_ssl.encoders.dropout import select_modalities
from rgbd_ssl.evaluation.inference import batch_by_size, stack_frames, use_eval_mode
from rgbd_ssl.evaluation.linear_head import LinearHead, fit_linear_head
from rgbd_ssl.evaluation.linear_probe import compute_class_fractions
from rgbd_ssl.methods.teacher_features import TeacherFeatures
from rgbd_ssl.segmentation.data import LabelledFrames
from rgbd_ssl.segmentation.networks.pyramid_head import PyramidHead
from rgbd_ssl.segmentation.segmenter import Segmenter
from rgbd_ssl.segmentation.task import compute_class_weights

INITIAL_FRAME_COUNT = 64
TEACHER_FRAME_COUNT = 256
L2_PENALTY = 0.02
TEACHER_BALANCE = 0.3
ABSENT_CLASS_LOGIT = -12.0


type FrameEncoder = Callable[[list[Frame]], Sequence[Tensor]]
"""Gives the (C, h, w) feature map of each of a batch of frames."""


def collect_cells(
    data: LabelledFrames, frame_count: int, device: torch.device, encode: FrameEncoder
) -> tuple[list[Tensor], list[Tensor]]:
    """The (cells, C) features and the (cells, classes) class fractions of each of up to `frame_count` frames."""
    frames = data.train.subsample_frames(frame_count)
    features = []
    class_fractions = []
    readable_frames = skip_unreadable(read_in_parallel(frames.read_frame, len(frames)), frames.info.source)
    for batch in batch_by_size(readable_frames, device):
        for frame, feature_map in zip(batch, encode(batch), strict=True):
            labels = data.classes.encode_labels(frame).to(device)
            features.append(feature_map.flatten(1).T.float())
            class_fractions.append(compute_class_fractions(labels, feature_map.shape[1:], len(data.classes.names)))
    return features, class_fractions


def fit_classifier(cells: Tensor, targets: Tensor) -> LinearHead:
    """For (N, C) features and (N, classes) weighted class fractions."""
    if not targets.any():
        return LinearHead(cells.new_zeros(cells.shape[1], targets.shape[1]), cells.new_zeros(targets.shape[1]))
    head = fit_linear_head(cells, targets, L2_PENALTY)
    return head._replace(bias=head.bias.nan_to_num(neginf=ABSENT_CLASS_LOGIT))


def _fit_on_frames(
    data: LabelledFrames, frame_count: int, balance: float, device: torch.device, encode: FrameEncoder
) -> LinearHead:
    features, class_fractions = map(torch.cat, collect_cells(data, frame_count, device, encode))
    return fit_classifier(features, class_fractions * compute_class_weights(data.pixel_counts, balance).to(device))


def create_frame_encoder(segmenter: Segmenter, encoder: Encoder) -> FrameEncoder:
    """The input of the pyramid head's linear classifier, computed with `encoder`."""
    network = segmenter.network
    assert isinstance(network, PyramidHead)

    def encode_frames(frames: list[Frame]) -> list[Tensor]:
        rgb, depth, intrinsics = stack_frames(frames, segmenter.device, segmenter.get_field_of_view_deg())
        inputs = segmenter.prepare_inputs(*select_modalities(segmenter.config.inputs, rgb, depth), intrinsics)
        with use_eval_mode(encoder):
            return list(network.linear[0](encoder.encode(*inputs, levels=network.pyramid.layers[-1:]).intermediates[0]))

    return encode_frames


def initialise_classifier(segmenter: Segmenter, data: LabelledFrames, balance: float) -> None:
    """Linear probing before fine-tuning (Kumar et al., 2022): a random head's gradients would distort the features."""
    assert segmenter.encoder and isinstance(segmenter.network, PyramidHead)
    encode = create_frame_encoder(segmenter, segmenter.encoder)
    head = _fit_on_frames(data, INITIAL_FRAME_COUNT, balance, segmenter.device, encode)
    segmenter.network.linear[1].load_state_dict({"weight": head.weight.T[..., None, None], "bias": head.bias})


class LinearTeacher:
    """A linear classifier on a large frozen encoder. With few labels it generalises better than a fine-tuned model."""

    def __init__(self, features: TeacherFeatures, data: LabelledFrames) -> None:
        self.features = features
        self.head = _fit_on_frames(data, TEACHER_FRAME_COUNT, TEACHER_BALANCE, features.device, self._encode_frames)

    def _encode_frames(self, frames: list[Frame]) -> list[Tensor]:
        return [features.feature_map for features in self.features.encode_frames(frames)]

    def compute_logits(self, frames: list[Frame]) -> Tensor:
        """(B, classes, h, w) for frames of equal size."""
        return self.head(torch.stack(self._encode_frames(frames)).float().permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
