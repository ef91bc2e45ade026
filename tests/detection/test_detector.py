import math
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import TINY, create_tiny_encoder
from hypothesis import given
from hypothesis import strategies as st
from torchvision.models.detection._utils import BoxCoder
from torchvision.ops import roi_align
from torchvision.ops.poolers import LevelMapper

import rgbd_ssl
from rgbd_ssl.detection.config import DetectorConfig, DetectorSettings
from rgbd_ssl.detection.cube.box_head import sample_rois
from rgbd_ssl.detection.cube.cube_head import CubeHead, Cubes, compute_cube_losses
from rgbd_ssl.detection.cube.pooling import pool_rois
from rgbd_ssl.detection.cube.proposals import ProposalNetwork
from rgbd_ssl.detection.cube.regions import Targets, decode_boxes, encode_boxes
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.detection.task import DetectionTask
from rgbd_ssl.detection.views import DetectionViews, DetectionViewSettings, sample_repeated_images
from rgbd_ssl.encoders import DropoutMix
from rgbd_ssl.encoders.vit_blocks import run_in_windows
from rgbd_ssl.geometry.boxes import Boxes, project_bounds
from rgbd_ssl.geometry.cameras import backproject_depth
from rgbd_ssl.scenes import CLASS_NAMES, SceneFrames

SCENES = SceneFrames(3, (60, 80), tilted=0.5)
seeds = st.integers(0, 2**31)


def create_detector_config(**overrides):
    settings = {"side": 48, "width": 8, "hidden": 16, "anchor": 8, "proposals": 20, "rois": 16} | overrides
    return DetectorConfig(**settings, class_names=list(CLASS_NAMES), category_ids=list(range(9)))


def create_tiny_detector(kind="vit", encoder=None, **overrides):
    return Detector(encoder or create_tiny_encoder(kind), create_detector_config(**overrides))


def create_scene_batch(**options):
    views = DetectionViews(DetectionViewSettings(**options), create_detector_config(), SCENES, SCENES.get_annotations())
    return views.augment_batch(views.crop_views(list(SCENES), [np.random.default_rng(seed) for seed in range(3)]))


def sample_bounds(count, image_size):
    corners = torch.rand(count, 2, 2) ** 2 * image_size
    return torch.cat([corners.amin(1), corners.amax(1) + 0.1], dim=1).clamp(max=image_size)


@given(seed=seeds, min_stride=st.sampled_from([3.5, 4]))
def test_roi_pooling_and_gradients_match_torchvision(seed, min_stride):
    torch.manual_seed(seed)
    strides = [min_stride * 2**level for level in range(4)]
    feature_maps = [
        torch.randn(2, 3, math.ceil(600 / stride), math.ceil(640 / stride), requires_grad=True) for stride in strides
    ]
    bounds = sample_bounds(12, 600)
    image_indices = torch.randint(2, (12,))
    rois = zip(torch.cat([image_indices[:, None], bounds], 1), LevelMapper(2, 5)([bounds]), strict=True)
    expected = torch.cat(
        [roi_align(feature_maps[level], roi[None], 7, 1 / strides[level], aligned=True) for roi, level in rois]
    )
    actual = pool_rois(feature_maps, strides, image_indices, bounds).view(-1, 7, 7, 3).permute(0, 3, 1, 2)
    assert torch.allclose(actual, expected, atol=1e-4)
    actual_gradients = torch.autograd.grad(actual.square().sum(), feature_maps, materialize_grads=True)
    expected_gradients = torch.autograd.grad(expected.square().sum(), feature_maps, materialize_grads=True)
    torch.testing.assert_close(actual_gradients, expected_gradients, atol=1e-2, rtol=1e-3)


@given(seed=seeds)
def test_box_encoding_matches_torchvision_and_round_trips(seed):
    torch.manual_seed(seed)
    reference, target = (sample_bounds(9, 40) + torch.tensor([0, 0, 2, 2]) for _ in range(2))
    deltas = encode_boxes(reference, target)
    assert torch.allclose(deltas, BoxCoder((1, 1, 1, 1)).encode_single(target, reference), atol=1e-5)
    assert torch.allclose(decode_boxes(reference, deltas, (50, 50)), target, atol=1e-4)


def test_sparse_rpn_outputs_match_dense_convolution():
    network = ProposalNetwork(create_detector_config(width=4, anchor=16), [4, 8])
    feature_maps = [torch.randn(2, 4, 5, 6), torch.randn(2, 4, 3, 3)]
    hidden_maps = [network.shared(feature_map).relu().permute(0, 2, 3, 1) for feature_map in feature_maps]
    dense = torch.cat([network.output(hidden).view(2, -1, 5) for hidden in hidden_maps], 1)
    image_indices = torch.randint(2, (300,))
    box_indices = torch.randint(dense.shape[1], (300,))
    assert torch.allclose(
        network.compute_outputs_at(feature_maps, image_indices, box_indices),
        dense[image_indices, box_indices],
        atol=1e-6,
    )
    assert network.generate_anchors(feature_maps)[1][3 * 5 + 1].tolist() == [0, -8, 32, 24]


def test_roi_sampling_excludes_background_in_ignore_regions():
    proposals = torch.tensor([[0.0, 0, 10, 11], [20, 20, 24, 24], [40, 40, 50, 50]])
    targets = Targets(torch.tensor([[0.0, 0, 10, 10]]), *[None] * 4, torch.tensor([[0.0, 0, 30, 30]]))
    sampled = sample_rois(proposals, targets, 16)
    assert len(sampled.foreground) == 2 and sampled.background.tolist() == [[40, 40, 50, 50]]


def test_cube_losses_are_disentangled():
    truth = Boxes(torch.tensor([[0.0, 0, 4]]), torch.tensor([[1.0, 2, 3]]), torch.eye(3)[None], torch.zeros(1))
    exact = Cubes(truth.centres / 4, truth.centres[:, 2:], truth.sizes, truth.rotations, torch.ones(1))
    weight = math.sqrt(2) / math.e
    changes = [
        ({"distances": torch.tensor([[4.3]])}, {"distance_loss": 0.1, "joint_loss": 0.6}),
        ({"rays": torch.tensor([[0.075, 0, 1]])}, {"centre_loss": 0.1, "joint_loss": 0.6}),
        ({"sizes": torch.tensor([[1.6, 2, 3]])}, {"size_loss": 0.1, "joint_loss": 0.6}),
        ({"rotations": torch.diag(torch.tensor([-1.0, 1, -1]))[None]}, {}),
    ]
    for change, expected in changes:
        losses = compute_cube_losses(exact._replace(**change), truth)
        assert losses.pop("uncertainty") == 1
        assert {name: float(loss) / weight for name, loss in losses.items() if loss} == pytest.approx(expected, 1e-4)


def test_distance_uses_measured_depth_and_falls_back_to_virtual_depth():
    bounds = torch.tensor([[10.0, 10, 30, 30]] * 2)
    classes = torch.zeros(2, dtype=torch.int64)
    intrinsics = torch.stack([torch.tensor([[focal, 0, 19.5], [0, focal, 19.5], [0, 0, 1]]) for focal in (50, 100)])
    depth = torch.full((2, 1, 40, 40), 3.0) * (torch.rand(40, 40) > 0.6)
    arguments = torch.zeros(2, 4), torch.arange(2), bounds, classes, intrinsics
    measured_head = CubeHead(4, 8, 1, use_measured_depth=True)
    virtual_head = CubeHead(4, 8, 1, use_measured_depth=False)
    measured_head.output.bias.data[-2] = 5.12
    virtual_head.output.bias.data[-1] = 5.12
    assert measured_head(*arguments, depth).fallback_distances.flatten().tolist() == pytest.approx([0.5, 1], abs=0.01)
    assert measured_head(*arguments, depth).distances.flatten().tolist() == pytest.approx([3, 3], abs=0.01)
    assert measured_head(*arguments, depth * 0).distances.flatten().tolist() == pytest.approx([0.5, 1], abs=0.01)
    assert virtual_head(*arguments, depth).distances.flatten().tolist() == pytest.approx([0.5, 1])


@pytest.mark.parametrize("flip", [0, 1])
def test_views_keep_boxes_depth_and_intrinsics_aligned(flip):
    batch = create_scene_batch(flip=flip, zoom=(0.7, 1.3), depth=rgbd_ssl.augment.DepthSettings(0, 0, 0, 0))
    views = batch["views"]
    for row, targets in enumerate(batch["targets"]):
        projected = project_bounds(targets.boxes.corners(), views.intrinsics[row]) + 0.5
        is_untruncated = ((projected > 1) & (projected < torch.tensor(batch["sizes"][row][::-1] * 2) - 1)).all(1)
        assert is_untruncated.any() and torch.allclose(
            projected[is_untruncated], targets.bounds[is_untruncated], atol=1e-3
        )
        points = backproject_depth(views.depth[row, None], views.intrinsics[row, None])[0].flatten(1).T
        local_points = (points - targets.centres[:, None]) @ targets.rotations
        assert (local_points.abs() < targets.sizes[:, None] / 2).all(2).any(1).all()


def test_repeat_factor_sampling_oversamples_rare_classes():
    annotations = SCENES.get_annotations().select_images(np.zeros(401, int))
    annotations.objects["category"] = np.where(annotations.objects["image"] == 7, 4, 3)
    annotations.objects["unreliable"] = annotations.objects["image"] == 9
    counts = np.bincount(sample_repeated_images(annotations, 0.09, seed=0))
    assert (counts[7], counts[9], counts.sum()) == (6, 0, 405)


def test_loss_spike_is_masked_with_nan():
    task = DetectionTask(create_tiny_detector(), DropoutMix())
    assert task.mask_loss_spike(torch.tensor(1.0)) == 1 and task.loss_ema == pytest.approx(1.98)
    assert task.mask_loss_spike(torch.tensor(7.9)).isfinite() and task.mask_loss_spike(torch.tensor(8.5)).isnan()


@pytest.mark.parametrize(
    ("kind", "encoder_options", "detector_options", "mix"),
    [
        *((kind, {}, {}, (0.25, 0.25, 0.5)) for kind in TINY),
        ("dinov2", {}, {"window": 2, "layers": [1, 1, 2, 2], "top_down": False, "distance": "virtual"}, (0, 0, 1)),
        ("vit", {}, {}, (1, 0, 0)),
        ("swin", {"fusion": "late_separate"}, {}, (0, 1, 0)),
        ("vit", {"fusion": "late_shared", "dropout_placement": "before_embedding"}, {}, (0, 0.5, 0.5)),
    ],
)
def test_trainable_parameters_get_gradients_with_and_without_boxes(kind, encoder_options, detector_options, mix):
    dropout = DropoutMix(*mix)
    encoder = create_tiny_encoder(kind, **encoder_options)
    task = DetectionTask(
        create_tiny_detector(encoder=encoder, inputs=dropout.get_inputs(), **detector_options), dropout
    )
    with_boxes = create_scene_batch()
    empty_targets = [Targets(*(tensor[:0] for tensor in targets)) for targets in with_boxes["targets"]]
    for batch in (with_boxes, with_boxes | {"targets": empty_targets}):
        task.train().zero_grad()
        task(batch)[0].backward()
        for name, parameter in task.named_parameters():
            if parameter.requires_grad:
                assert parameter.grad is not None and not parameter.grad.isnan().any(), name


def test_window_attention_matches_masked_attention():
    tokens = torch.randn(2, 4 * 6, 8)
    window = (torch.arange(4)[:, None] // 2 * 3 + torch.arange(6) // 2).flatten()
    expected = F.scaled_dot_product_attention(tokens, tokens, tokens, window[:, None] == window)
    assert torch.allclose(
        run_in_windows(lambda x: F.scaled_dot_product_attention(x, x, x), tokens, (4, 6), 2), expected, atol=1e-5
    )
    uneven = torch.randn(2, 1 + 5 * 7, 8)
    assert torch.allclose(run_in_windows(lambda x: 2 * x, uneven, (5, 7), 3), 2 * uneven)


@pytest.mark.parametrize("kind", ["dinov2", "swin", "dla"])
def test_save_and_load_preserve_detections(kind, tmp_path):
    detector = create_tiny_detector(kind, window=2 if kind == "dinov2" else 0).eval()
    frame = SCENES[0]
    detector.network.cube_head.size_priors.uniform_(0.5, 2)
    loaded = rgbd_ssl.load_detector(detector.save_pretrained(tmp_path))
    (expected,) = detector(frame.rgb[None], frame.depth[None], frame.intrinsics)
    (actual,) = loaded(frame.rgb[None], frame.depth[None], frame.intrinsics)
    assert len(expected.scores) and torch.equal(actual.scores, expected.scores)
    assert torch.equal(actual.boxes.corners(), expected.boxes.corners())
    (with_zero_depth,) = loaded(frame.rgb[None], frame.depth[None] * 0, frame.intrinsics)
    (without_depth,) = loaded(frame.rgb[None], None, frame.intrinsics)
    assert torch.allclose(with_zero_depth.boxes.centres, without_depth.boxes.centres, atol=1e-4)
    with pytest.raises(ValueError, match="load_detector"):
        rgbd_ssl.load_encoder(tmp_path)


def test_colour_only_detector_ignores_depth_and_allows_empty_output():
    detector = create_tiny_detector(inputs="colour").eval()
    frame = SCENES[0]
    (with_depth,) = detector(frame.rgb[None], frame.depth[None], frame.intrinsics)
    (without_depth,) = detector(frame.rgb[None], None, frame.intrinsics)
    assert torch.equal(with_depth.boxes.centres, without_depth.boxes.centres)
    with pytest.raises(ValueError, match="colour alone"):
        detector(None, frame.depth[None], frame.intrinsics)
    detector.network.box_head.logits.bias.data[-1] = 50
    assert len(detector(frame.rgb[None], None, frame.intrinsics)[0].boxes) == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [("side", 8), ("width", 0), ("rois", -1), ("candidates", [5, 0]), ("layers", [1]), ("window", -2)],
)
def test_settings_errors_name_the_parameter_and_value(name, value):
    with pytest.raises(ValueError, match=rf"detector\.{name} .* got {re.escape(str(value))}\."):
        DetectorSettings(**{name: value})


def test_config_takes_architecture_fields_positionally():
    config = DetectorConfig(48, "virtual", 16)
    assert (config.side, config.distance, config.width) == (48, "virtual", 16)
