import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import create_tiny_encoder, run_script
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.classification import multiclass_confusion_matrix, multiclass_jaccard_index

from rgbd_ssl.data.splits import hold_out_frames
from rgbd_ssl.evaluation import linear_head
from rgbd_ssl.evaluation.diagnostics import compute_drift, compute_effective_rank, compute_retrieval_accuracy
from rgbd_ssl.evaluation.linear_probe import ProbeSettings, _predict_classes, run_linear_probe
from rgbd_ssl.evaluation.metrics import ConfusionMatrix
from rgbd_ssl.pretraining.data import count_diagnostic_frames
from rgbd_ssl.scenes import SceneFrames


@given(st.integers(2, 9), st.sampled_from([0, 255]), st.integers(0, 100))
def test_miou_matches_torchmetrics(class_count, ignore_label, seed):
    generator = torch.Generator().manual_seed(seed)
    predicted, labels = torch.randint(int(ignore_label == 0), class_count, (2, 3, 10, 10), generator=generator)
    labels[:, 0] = ignore_label
    matrix = ConfusionMatrix(1, ignore_label)
    for pair in zip(predicted, labels, strict=True):
        matrix.add_predictions(*pair)
    assert torch.equal(
        matrix.counts, multiclass_confusion_matrix(predicted, labels, class_count, ignore_index=ignore_label)
    )
    expected = multiclass_jaccard_index(predicted, labels, class_count, ignore_index=ignore_label)
    assert matrix.compute_mean_iou() == pytest.approx(100 * float(expected), abs=1e-3)


def test_linear_head_converges_to_the_optimum():
    features = torch.randn(600, 12) @ torch.randn(12, 12) + 5
    labels = (features[:, :3] + torch.randn(600, 3)).argmax(1) + 1
    head = linear_head.fit_linear_head(features, F.one_hot(labels).float())
    weight = head.weight[:, 1:].requires_grad_()
    bias = head.bias[1:].requires_grad_()
    penalty = linear_head.L2_PENALTY / 2 * (weight * features.std(0, correction=0)[:, None]).square().sum()
    (F.cross_entropy(features @ weight + bias, labels - 1) + penalty).backward()
    assert max(weight.grad.abs().max(), bias.grad.abs().max()) < 2e-3
    assert head(features).argmax(1).min() == 1


def test_probe_predicts_the_argmax_of_upsampled_logits():
    head = linear_head.LinearHead(torch.randn(4, 9), 3 * torch.randn(9))
    feature_map = torch.randn(4, 3, 5)
    logits = F.interpolate(head(feature_map.permute(1, 2, 0)).permute(2, 0, 1)[None], (31, 47), mode="bilinear")
    assert torch.equal(_predict_classes(head, feature_map, (31, 47)), logits[0].argmax(0))


class DepthLabelledFrames(SceneFrames):
    """Labels are a function of depth and independent of colour."""

    def read_frame(self, index):
        frame = super().read_frame(index)
        is_far = torch.rand(6, 8, generator=torch.Generator().manual_seed(index + 100 * self.seed)) < 0.5
        is_far = is_far.repeat_interleave(8, 0).repeat_interleave(8, 1)
        return replace(frame, depth=1 + 4.0 * is_far[None], labels=is_far.byte())


def test_probe_scores_only_the_informative_modality_highly():
    encoder = create_tiny_encoder(depth_encoding="inverse").train()
    scores = run_linear_probe(
        encoder, DepthLabelledFrames(24, (48, 64)), DepthLabelledFrames(8, (48, 64), seed=1), ProbeSettings(side=48)
    ).scores
    assert scores["depth"] > 80 and scores["colour"] < 40 and scores["both with holes"] < scores["both"]
    assert encoder.training


class BinaryMaskFrames(DepthLabelledFrames):
    def read_frame(self, index):
        frame = super().read_frame(index)
        return replace(frame, labels=255 * frame.labels)


def test_probe_scores_both_classes_of_binary_masks():
    encoder = create_tiny_encoder(depth_encoding="inverse")
    scores = []
    for dataset_class in (DepthLabelledFrames, BinaryMaskFrames):
        train, val = (dataset_class(4, (48, 64), seed) for seed in (0, 1))
        for frames in (train, val):
            frames.info.class_names = ["near", "far"]
        scores.append(run_linear_probe(encoder, train, val, ProbeSettings(side=48), ["colour"]))
    assert scores[0] == scores[1]


def test_probe_script_writes_scores_and_rejects_training_frames(dataset, export, tmp_path):
    arguments = ["--data.path", dataset, "--encoder.name", export, "--output", tmp_path]
    run_script("downstream.probe", arguments)
    assert all(0 < score < 100 for score in json.loads((tmp_path / "probe.json").read_text())["mIoU"].values())
    with pytest.raises(SystemExit, match="also training frames"):
        run_script("downstream.probe", [*arguments, "--eval.split", "train"])


@given(st.integers(1, 12))
def test_effective_rank_counts_orthonormal_directions(rank):
    directions = torch.linalg.qr(torch.randn(16, 16, dtype=torch.float64)).Q[:rank]
    assert compute_effective_rank(3 * directions.repeat(5, 1)) == pytest.approx(rank, abs=1e-3)


def test_retrieval_accuracy_is_top_1_after_centring():
    features = torch.randn(10, 64)
    assert compute_retrieval_accuracy(features + 50, features) == 100
    assert compute_retrieval_accuracy(features[[1, 0, *range(2, 10)]], features) == pytest.approx(80)


def test_drift_is_the_cosine_distance():
    features = torch.randn(10, 64)
    assert compute_drift(2 * features, features) == 0
    assert compute_drift(-features, features) == 2


@given(st.lists(st.integers(4, 60), min_size=1, max_size=12))
def test_held_out_and_training_recordings_are_disjoint(recording_lengths):
    recording_indices = np.repeat(np.arange(len(recording_lengths)), recording_lengths)
    frames = SceneFrames(len(recording_indices))
    frames.get_recording = lambda index: str(recording_indices[index])
    train_indices, held_out_indices = hold_out_frames(frames, count_diagnostic_frames(len(frames), 0.05))
    assert sorted([*train_indices, *held_out_indices]) == list(range(len(recording_indices))) and len(train_indices) > 0
    assert (len(held_out_indices) >= 4) == (len(recording_indices) >= 16)
    if len(recording_lengths) > 1:
        assert not set(recording_indices[train_indices]) & set(recording_indices[held_out_indices])
    else:
        assert list(held_out_indices) == list(range(len(train_indices), len(recording_indices)))
