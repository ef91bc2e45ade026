from unittest import mock

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
from helpers import create_tiny_encoder
from hypothesis import given
from hypothesis import strategies as st
from lightly.loss import BarlowTwinsLoss, DINOLoss
from rgbd_ssl.recipes.barlow import BarlowSettings, BarlowTwins
from rgbd_ssl.recipes.dino import Dino, DinoSettings
from rgbd_ssl.recipes.mae import MaeSettings, MaskedAutoencoder
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map

from rgbd_ssl.augment import ColourSettings, MultiViewTransform, ViewSettings
from rgbd_ssl.encoders import DropoutMix
from rgbd_ssl.errors import TrainingFailed
from rgbd_ssl.methods import AnchorSettings, teachers
from rgbd_ssl.methods.anchor import AnchorLoss, crop_teacher_features
from rgbd_ssl.methods.losses import compute_barlow_loss
from rgbd_ssl.scenes import SceneFrames
from rgbd_ssl.training import OptimiserSettings, Progress
from rgbd_ssl.training.optimisers import apply_schedules, create_optimiser

FRAMES = SceneFrames(4, (48, 64))
KEYS = [(index, index) for index in range(4)]


def create_batch(view_count, **settings):
    transform = MultiViewTransform(ViewSettings(size=32, local_size=16, **settings), view_count)
    generators = [np.random.default_rng(index) for index in range(len(FRAMES))]
    return transform.augment_batch(transform.crop_views(list(FRAMES), generators))


@given(st.integers(2, 24), st.integers(2, 40))
def test_barlow_loss_and_gradient_match_lightly(count, width):
    views = torch.randn(2, count, width, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    views.requires_grad_()
    actual = compute_barlow_loss(*views, 0.0051)[0]
    expected = BarlowTwinsLoss(0.0051)(*views)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, views), torch.autograd.grad(expected, views))


def test_batched_projector_matches_lightly_per_view():
    method = BarlowTwins(create_tiny_encoder(), BarlowSettings(width=48))
    pooled = torch.randn(2, 6, 32)
    torch.testing.assert_close(method.project_views(pooled), torch.stack([method.projector(view) for view in pooled]))


def test_dino_loss_gradient_and_centre_match_lightly():
    method = Dino(create_tiny_encoder(), DinoSettings(prototypes=24, hidden_width=16)).train()
    method.dropout = DropoutMix(0, 0, 1)
    batch = create_batch(2, local_count=3)
    reference = DINOLoss(24)
    for _ in range(2):
        student = [method.head(method.encoder(*batch[name][:3])) for name in ("views", "local")]
        teacher = method.teacher_head(method.teacher(*batch["views"][:3]))
        expected = reference(teacher.split(4), torch.cat(student).split(4))
        actual = method(batch)[0]
        torch.testing.assert_close(actual, expected)
        torch.testing.assert_close(method.centre, reference.center[0, 0])
        weights = list(method.encoder.parameters())
        torch.testing.assert_close(
            *(torch.autograd.grad(loss, weights) for loss in (actual, expected)), atol=1e-4, rtol=1e-3
        )


def test_dino_schedules_and_collapse_detection():
    settings = DinoSettings(prototypes=8, hidden_width=8, momentum=0.9, teacher_temperature=(0.04, 0.07))
    method = Dino(create_tiny_encoder(), settings)
    initial_bias = method.teacher.depth_embedding.proj.bias.clone()
    method.encoder.depth_embedding.proj.bias.data += 1
    method.begin_step({}, Progress(15, 100))
    method.end_step(Progress(50, 100))
    assert method.temperature == pytest.approx(0.055)
    torch.testing.assert_close(method.teacher.depth_embedding.proj.bias, initial_bias + 0.05)
    with pytest.raises(TrainingFailed, match="uniform"):
        method.review({"batch_entropy": np.log(8), "teacher_entropy": np.log(8)}, Progress(900, 1000))


def test_layer_wise_learning_rates_follow_schedule():
    method = Dino(create_tiny_encoder(), DinoSettings(prototypes=8, hidden_width=8, freeze_prototypes=0.5))
    settings = OptimiserSettings(lr=1, layer_decay=0.5, depth_lr=3, head_lr=2, warmup=0.1, final_lr_scale=0)
    optimiser = create_optimiser(method, settings)
    model = method.encoder.backbone.model
    groups = {parameter: group for group in optimiser.param_groups for parameter in group["params"]}
    assert set(groups) == {parameter for parameter in method.parameters() if parameter.requires_grad}
    parameters = [model.norm.weight, model.blocks[0].mlp.fc1.weight, model.pos_embed]
    parameters += [method.encoder.depth_embedding.proj.weight, method.head.last_layer.weight_v]
    for step, expected_lrs in ((4, [0.5, 0.25, 0.125, 1.5, 0]), (55, [0.5, 0.25, 0.125, 1.5, 1])):
        apply_schedules(optimiser, settings, Progress(step, 100))
        assert [groups[parameter]["lr"] for parameter in parameters] == pytest.approx(expected_lrs)
    assert [groups[parameter]["weight_decay"] > 0 for parameter in parameters] == [False, True, False, True, True]


def test_crop_teacher_features_matches_antialiased_resize():
    feature_maps = torch.randn(2, 5, 24, 32)
    windows = torch.tensor([[0.0, 1, 0, 1]] * 2 + [[0.0, 1, 1, 0]] * 2)
    full_crop = crop_teacher_features(feature_maps, windows, 8).permute(0, 3, 1, 2)
    expected = F.interpolate(feature_maps, (8, 8), mode="bilinear", antialias=True)
    torch.testing.assert_close(full_crop, torch.cat([expected, expected.flip(-1)]))
    windows = torch.tensor([[2 / 24, 10 / 24, 4 / 32, 12 / 32]] * 2)
    partial_crop = crop_teacher_features(feature_maps, windows, 8).permute(0, 3, 1, 2)
    torch.testing.assert_close(partial_crop, feature_maps[..., 2:10, 4:12])


def test_anchor_loss_is_zero_on_teacher_input_with_and_without_cache():
    encoder = create_tiny_encoder()
    frames = SceneFrames(4, (32, 32))
    transform = MultiViewTransform(ViewSettings(size=32, area=(1, 1), aspect=1, flip=0), 1)
    batch = transform.crop_views(list(frames), [np.random.default_rng(0)] * 4)
    for memory_gb, expected_cache_size in ((1, 4), (0, 0)):
        anchor = AnchorLoss(
            encoder,
            AnchorSettings(teacher=None, side=32, geometry=0, memory_gb=memory_gb),
            frames.read_frame,
            [frames[0]],
        )
        batch |= anchor.compute_targets(KEYS)
        assert anchor(encoder.encode(batch["views"].rgb, None), batch)[0] < 1e-5
        assert anchor(encoder.encode(batch["views"].rgb.flip(-1), None), batch)[0] > 0.05
        assert len(anchor.cached_targets) == expected_cache_size


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "eva02_tiny_patch14_224"])
def test_anchor_loss_accepts_timm_teacher(name, monkeypatch):
    monkeypatch.setattr(teachers, "create_timm_model", lambda name, pretrained: timm.create_model(name, num_classes=0))
    encoder = create_tiny_encoder()
    batch = create_batch(1)
    anchor = AnchorLoss(encoder, AnchorSettings(teacher=name, side=64), FRAMES.read_frame, [FRAMES[0]])
    loss, _ = anchor(encoder.encode(*batch["views"][:3]), batch | anchor.compute_targets(KEYS))
    loss.backward()
    assert encoder.depth_embedding.proj.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("kind", ["vit", "swin"])
def test_forward_needs_no_device_synchronisation(kind):
    """Fake CUDA tensors need no GPU, and raise on a stray CPU tensor or on a value read in Python."""
    settings = ViewSettings(
        size=32, local_count=2, local_size=16, colour=ColourSettings(blur=(1, 1, 1), solarise=(1, 1, 1))
    )
    transform = MultiViewTransform(settings, 2)
    encoder = create_tiny_encoder(kind, drop_path=0.1)
    anchor = AnchorLoss(encoder, AnchorSettings(teacher=None, side=64), FRAMES.read_frame, [FRAMES[0]])
    batch = transform.crop_views(list(FRAMES), [np.random.default_rng(0)] * 4)
    batch |= anchor.compute_targets(KEYS)
    methods = (
        BarlowTwins(encoder, BarlowSettings()),
        Dino(encoder, DinoSettings()),
        MaskedAutoencoder(encoder, MaeSettings()),
    )
    with FakeTensorMode(), torch.no_grad(), mock.patch("rgbd_ssl.augment.depth._get_noise_fields") as fields:

        def create_fake_cuda_tensor(tensor):
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda")

        fields.return_value = [torch.empty(512, 512, device="cuda")] * 2
        anchor.centre = create_fake_cuda_tensor(anchor.centre)
        augmented = transform.augment_batch(tree_map(create_fake_cuda_tensor, batch))
        for method in methods:
            method.anchor = anchor
            state = tree_map(create_fake_cuda_tensor, dict(method.named_parameters()) | dict(method.named_buffers()))
            assert torch.func.functional_call(method.train(), state, (augmented,))[0].is_cuda


def test_mae_features_do_not_depend_on_masked_pixels():
    method = MaskedAutoencoder(create_tiny_encoder(), MaeSettings(mask=(0.6, 0.6), decoder_width=32))
    batch = create_batch(1)
    views = batch["views"]
    decoder_inputs = []
    method.decoder.register_forward_pre_hook(lambda _, arguments: decoder_inputs.append(arguments[0]))
    is_masked = ~method.sample_visibility(views).repeat_interleave(8, 2).repeat_interleave(8, 3)
    method(batch)
    method({"views": views._replace(rgb=views.rgb * ~is_masked[:, :1], depth=views.depth + is_masked[:, 1:])})
    torch.testing.assert_close(*decoder_inputs)
    method.dropout = DropoutMix(0, 0, 1)
    large_batch = views._replace(random_values=torch.rand(500, 4))
    assert method.sample_visibility(large_batch).float().mean((0, 1)) == pytest.approx(
        torch.full((4, 4), 0.4), abs=0.06
    )
