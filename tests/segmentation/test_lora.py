import copy

import pytest
import torch
from helpers import build_segmenter_flags, create_inputs, create_tiny_encoder, create_tiny_segmenter
from scipy.stats import pearsonr
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_map

from rgbd_ssl.augment import Views
from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.geometry.cameras import create_centred_intrinsics
from rgbd_ssl.scenes import CLASS_NAMES
from rgbd_ssl.segmentation.data import open_labelled_frames
from rgbd_ssl.segmentation.run import create_segmenter, create_segmenter_encoder
from rgbd_ssl.segmentation.settings import SegmentationSettings, resolve_settings
from rgbd_ssl.segmentation.task import LoraSettings, SegmentationTask, compute_correlation_loss

BOTH = [True, True]
COLOUR = [True, False]
DEPTH = [False, True]


def create_lora_segmenter():
    segmenter = create_tiny_segmenter(adapter_rank=4)
    for up in segmenter.network.adapter.up:
        torch.nn.init.normal_(up)
    return segmenter


def copy_without_lora(segmenter):
    baseline = copy.deepcopy(segmenter)
    baseline.network.adapter = None
    baseline.config.adapter_rank = 0
    return baseline


def create_batch(keep):
    torch.manual_seed(0)
    rgb, depth = (image[..., :32, :48] for image in create_inputs(len(keep)))
    intrinsics = create_centred_intrinsics(32, 48).expand(len(keep), 3, 3)
    random_values = torch.full((len(keep), 4), 0.5)
    labels = torch.randint(len(CLASS_NAMES), (len(keep), 32, 48))
    views = Views(rgb, depth, intrinsics, random_values, random_values)
    return {"views": views, "labels": labels, "keep": torch.tensor(keep), "is_registered": torch.ones(len(keep)).bool()}


def run_step(segmenter, keep, black_indices=(), **settings):
    task = SegmentationTask(segmenter.train(), torch.ones(len(CLASS_NAMES)), LoraSettings(**settings))
    task.zero_grad()
    batch = create_batch(keep)
    batch["views"].rgb[list(black_indices)] = 0
    loss, metrics = task(batch)
    loss.backward()
    return metrics


@pytest.mark.parametrize("black_indices", [[], [1], [0, 1, 2]])
@pytest.mark.parametrize("chunk_tokens", [50, 1600])
def test_lora_equals_merged_weights_on_black_images_only(black_indices, chunk_tokens, monkeypatch):
    monkeypatch.setattr("rgbd_ssl.encoders.backbones.CPU_CHUNK_TOKENS", chunk_tokens)
    segmenter = create_lora_segmenter()
    rgb, depth = create_inputs(3)
    rgb[black_indices] = 0
    lora = segmenter.network.adapter
    merged = copy_without_lora(segmenter)
    blocks = merged.encoder.backbone.get_blocks()
    factor_pairs = zip(lora.up, lora.down, strict=True)
    for index, block in enumerate(blocks[::-1]):
        for layer in (block.attn.qkv, block.attn.proj, block.mlp.fc1, block.mlp.fc2):
            layer.weight.data += 0.3 * 0.25 ** (index / len(blocks)) * torch.matmul(*next(factor_pairs))
    expected = copy_without_lora(segmenter)(rgb, depth)
    assert not torch.allclose(expected, merged(rgb, depth), atol=0.01)
    expected[black_indices] = merged(rgb, depth)[black_indices]
    torch.testing.assert_close(segmenter(rgb, depth), expected, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(segmenter(None, depth), merged(None, depth), atol=1e-4, rtol=1e-4)


def test_depth_only_views_do_not_change_encoder_gradients():
    segmenter = create_lora_segmenter()
    baseline = copy_without_lora(segmenter)
    run_step(segmenter, [BOTH, DEPTH, COLOUR])
    run_step(baseline, [BOTH, BOTH, COLOUR])
    for actual, expected in zip(segmenter.encoder.parameters(), baseline.encoder.parameters(), strict=True):
        torch.testing.assert_close(actual.grad, expected.grad)
    assert all(weight.grad.any() for weight in segmenter.network.adapter.parameters())


def test_lora_trains_on_depth_only_views_and_the_extra_fraction():
    segmenter = create_lora_segmenter()
    first, second, all_views = (run_step(segmenter, keep) for keep in ([DEPTH, BOTH], [COLOUR, DEPTH], [DEPTH, DEPTH]))
    for name in ("depth_loss", "guidance_loss"):
        assert 0 < first[name] < all_views[name]
    assert run_step(segmenter, [BOTH, BOTH], extra=0.6) == all_views
    torch.testing.assert_close(first["depth_loss"] + second["depth_loss"], all_views["depth_loss"])

    no_views = run_step(segmenter, [BOTH, COLOUR])
    assert no_views["depth_loss"] == no_views["guidance_loss"] == 0
    # DDP needs a gradient even then, so it is zero and not None.
    assert not any(weight.grad.any() for weight in segmenter.network.adapter.parameters())


def test_black_frames_train_the_lora_but_not_the_encoder():
    segmenter = create_lora_segmenter()
    metrics = run_step(segmenter, [BOTH, BOTH], black_indices=[0, 1])
    assert not any(weight.grad.any() for weight in segmenter.encoder.parameters() if weight.requires_grad)
    assert metrics["guidance_loss"] == 0 and metrics["depth_loss"] == run_step(segmenter, [DEPTH, DEPTH])["depth_loss"]


def test_cuda_step_needs_no_host_synchronisation():
    task = SegmentationTask(create_lora_segmenter().train(), torch.ones(len(CLASS_NAMES)), LoraSettings())
    state = dict(task.named_parameters()) | dict(task.named_buffers())
    batch = create_batch([BOTH, DEPTH])
    with FakeTensorMode(), torch.no_grad():
        state, batch = tree_map(
            lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype, device="cuda"), (state, batch)
        )
        assert torch.func.functional_call(task, state, (batch,))[0].is_cuda


def test_correlation_loss_matches_scipy_pearsonr():
    features, target = torch.randn(2, 3, 16, 4, 5) + torch.randn(3, 16, 1, 1) + 2
    expected = 1 - pearsonr(features, target, axis=1).statistic.mean((1, 2))
    assert compute_correlation_loss(features, target).tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("kind", "flags", "expected_rank"),
    [
        ("dinov2", [], LoraSettings.rank),
        ("vit", ["--adapter.rank=3"], 3),
        ("swin", [], 0),
        ("vit", ["--config=seg_plain"], 0),
        ("vit", ["--inputs=depth"], 0),
    ],
)
def test_lora_requires_a_vit_and_modality_dropout(kind, flags, expected_rank, dataset, tmp_path):
    encoder_directory = create_tiny_encoder(kind).save_pretrained(tmp_path / "encoder")
    settings = parse_settings(
        SegmentationSettings, build_segmenter_flags(dataset, encoder_directory, tmp_path / "run", *flags)
    )
    data = open_labelled_frames(settings)
    encoder = create_segmenter_encoder(settings, data.splits)
    settings = resolve_settings(settings, data.splits, encoder, len(data.train))
    lora = create_segmenter(settings, encoder, data).network.adapter
    assert (len(lora.down[0]) if lora else 0) == expected_rank
