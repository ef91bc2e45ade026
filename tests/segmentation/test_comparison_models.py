from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from helpers import build_segmenter_flags, create_inputs, create_tiny_segmenter, run_script
from safetensors.torch import load_file
from timm.data import IMAGENET_DEFAULT_MEAN
from transformers import SegformerConfig, SegformerForSemanticSegmentation

import rgbd_ssl
from rgbd_ssl.scenes import SceneFrames
from rgbd_ssl.segmentation import Segmenter, two_stage
from rgbd_ssl.segmentation.config import SegmenterConfig
from rgbd_ssl.segmentation.networks import mit_weights
from rgbd_ssl.segmentation.networks.hamburger import reconstruct_low_rank
from rgbd_ssl.segmentation.networks.mit_weights import load_segformer_weights
from rgbd_ssl.segmentation.networks.segformer import Mit
from rgbd_ssl.segmentation.networks.token_fusion import swap_tokens
from rgbd_ssl.segmentation.task import LoraSettings, SegmentationTask
from rgbd_ssl.training.optimisers import OptimiserSettings, apply_schedules, create_optimiser
from rgbd_ssl.training.task import Progress

PUBLISHED_PARAMETER_COUNTS = {  # (encoder, total) for 40 classes.
    "segformer_b0": (3_319_392, 3_724_424),
    "segformer_b1": (13_151_424, 13_687_528),
    "segformer_b2": (24_196_288, 27_377_384),
    "cmx_b0": (10_795_720, 12_130_544),
    "cmx_b1": (42_894_728, 44_491_696),
    "cmx_b2": (64_984_456, 66_581_424),
    "tokenfusion_b0": (3_643_760, 4_048_794),
    "tokenfusion_b1": (14_425_808, 14_961_914),
    "tokenfusion_b2": (25_482_320, 26_018_426),
    "dformer_tiny": (4_964_000, 6_003_912),
    "dformer_small": (17_477_856, 18_747_144),
    "dformer_base": (28_255_552, 29_524_840),
    "dformer_large": (37_679_184, 39_030_392),
}
SMALLEST_MODELS = [("segformer_b0", "colour"), ("cmx_b0", "both"), ("tokenfusion_b0", "both")]
SMALLEST_MODELS += [("dformer_tiny", inputs) for inputs in ("both", "colour", "depth")]


def create_model(model, inputs="both", class_count=9):
    class_names = list(map(str, range(class_count)))
    label_values = list(range(class_count))
    return Segmenter(
        None, SegmenterConfig(model, 64, class_names=class_names, label_values=label_values, inputs=inputs)
    )


def count_parameters(model, inputs="both"):
    with torch.device("meta"):
        network = create_model(model, inputs, 40).network
    sizes = {name: parameter.numel() for name, parameter in network.named_parameters()}
    return sum(size for name, size in sizes.items() if not name.startswith(("head", "ensemble"))), sum(sizes.values())


@pytest.mark.parametrize("model", PUBLISHED_PARAMETER_COUNTS)
def test_parameter_counts_match_the_published_values(model):
    assert count_parameters(model) == PUBLISHED_PARAMETER_COUNTS[model]


@pytest.mark.parametrize(("inputs", "expected_difference"), [("depth", -576), ("colour", 288)])
def test_single_modality_dformer_differs_by_its_stem_parameters(inputs, expected_difference):
    expected = PUBLISHED_PARAMETER_COUNTS["dformer_small"][1] + expected_difference
    assert count_parameters("dformer_small", inputs)[1] == expected


@pytest.mark.parametrize(("model", "inputs"), SMALLEST_MODELS)
def test_model_trains_every_parameter_and_overfits_two_frames(model, inputs, tmp_path):
    frames = list(SceneFrames(2, (64, 64)))
    segmenter = create_model(model, inputs)
    rgb, depth, labels = (
        torch.stack([getattr(frame, name) for frame in frames]) for name in ("rgb", "depth", "labels")
    )
    views = SimpleNamespace(rgb=rgb / 255, depth=depth, intrinsics=None)
    task = SegmentationTask(segmenter, torch.ones(9), LoraSettings())
    settings = OptimiserSettings(lr=1e-3, head_lr=None)
    optimiser = create_optimiser(task, settings)
    optimised_parameters = {parameter for group in optimiser.param_groups for parameter in group["params"]}
    assert optimised_parameters == set(segmenter.parameters())
    untrained = dict(segmenter.named_parameters())
    for step in range(60):
        apply_schedules(optimiser, settings, Progress(step, 60))
        optimiser.zero_grad()
        task({"views": views, "labels": labels.short(), "keep": None})[0].backward()
        if step == 0:
            assert all(parameter.grad is not None for parameter in segmenter.parameters())
        # Drop path skips blocks at random, and a bias before a batch norm has zero gradient.
        untrained = {
            name: parameter for name, parameter in untrained.items() if not parameter.grad.any() and "bias" not in name
        }
        optimiser.step()
    assert not list(untrained)
    logits = segmenter.eval()(rgb, depth)
    assert (logits.argmax(1) == labels).float().mean() > 0.88
    assert torch.equal(rgbd_ssl.load_segmenter(segmenter.save_pretrained(tmp_path))(rgb, depth), logits)


@pytest.mark.parametrize(("model", "inputs"), SMALLEST_MODELS)
@pytest.mark.parametrize("zero_input", ["dropped_modalities", "masked_region"])
def test_zero_inputs_give_bounded_gradients_at_initialisation(model, inputs, zero_input):
    torch.manual_seed(0)
    rgb, depth = create_inputs(3, 64, 64)
    keep = torch.ones(3, 2, dtype=torch.bool)
    if zero_input == "dropped_modalities":
        keep[0, 0] = False
        keep[1, 1] = False
    else:  # As a first stage masks the background.
        rgb[..., 20:, :] = torch.tensor(IMAGENET_DEFAULT_MEAN).view(3, 1, 1)
        depth[..., 20:, :] = 0
    task = SegmentationTask(create_model(model, inputs).train(), torch.ones(9), LoraSettings())
    views = SimpleNamespace(rgb=rgb, depth=depth, intrinsics=None)
    loss, _ = task({"views": views, "labels": torch.randint(9, (3, 64, 64)), "keep": keep})
    loss.backward()
    assert torch.nn.utils.get_total_norm([parameter.grad for parameter in task.parameters()]) < 100


@pytest.fixture(scope="module")
def segformer(tmp_path_factory):
    model = SegformerForSemanticSegmentation(SegformerConfig(num_labels=3)).eval()
    for parameter in model.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    directory = tmp_path_factory.mktemp("segformer")
    model.save_pretrained(directory)
    return SimpleNamespace(model=model, directory=directory)


def test_mit_matches_transformers_segformer(segformer):
    image = torch.randn(2, 3, 64, 96)
    expected = segformer.model(image, output_hidden_states=True).hidden_states
    cmx = create_model("cmx_b0").network.eval()
    load_segformer_weights(cmx, str(segformer.directory))
    for mit in (cmx.colour_mit, cmx.depth_mit):
        torch.testing.assert_close(mit(image), list(expected), atol=2e-4, rtol=1e-4)
    token_fusion = create_model("tokenfusion_b0").network.eval()
    load_segformer_weights(token_fusion, str(segformer.directory))
    actual = token_fusion.mit(image.repeat(2, 1, 1, 1))[-1]
    torch.testing.assert_close(actual, expected[-1].repeat(2, 1, 1, 1), atol=2e-4, rtol=1e-4)


def test_mit_loads_a_hub_checkpoint_in_pytorch_format(segformer, tmp_path, monkeypatch):
    torch.save(load_file(segformer.directory / "model.safetensors"), tmp_path / "pytorch_model.bin")
    monkeypatch.setattr(mit_weights, "snapshot_download", lambda repo_id, **_: {"owner/mit": tmp_path}[repo_id])
    actual = Mit("b0")
    expected = Mit("b0")
    load_segformer_weights(actual, "owner/mit")
    load_segformer_weights(expected, str(segformer.directory))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())


def test_mit_rejects_mismatched_or_missing_weights(segformer, tmp_path):
    with pytest.raises(ValueError, match="no SegFormer encoder of this size"):
        load_segformer_weights(Mit("b1"), str(segformer.directory))
    with pytest.raises(ValueError, match="has no model.safetensors"):
        load_segformer_weights(Mit("b0"), str(tmp_path))


def test_swap_tokens_replaces_low_scores_with_the_other_modality():
    updates = torch.tensor([[1.0, 2], [10, 20]])
    scores = torch.tensor([[0.5, 0.01], [0.01, 0.25]])
    assert swap_tokens(updates[..., None], scores[..., None])[..., 0].tolist() == [[0.5, 5], [0.5, 5]]


def test_nmf_converges_on_low_rank_values():
    values = torch.rand(1, 40, 3) @ torch.rand(1, 3, 50)
    bases = torch.rand(1, 40, 8)
    errors = [
        float((reconstruct_low_rank(values, bases, iteration_count) - values).norm() / values.norm())
        for iteration_count in (1, 7, 300)
    ]
    assert errors == sorted(errors, reverse=True) and errors[-1] < 0.02


def test_two_stage_composes_segmenters_with_different_encoders(tmp_path):
    first = create_tiny_segmenter(inputs="depth")
    second = create_tiny_segmenter("swin", 64, "colour")
    rgb, depth = create_inputs(2, 64, 96)
    background = int(first(None, depth).argmax(1).flatten().mode().values)
    pipeline = rgbd_ssl.load_segmenter(two_stage(first, second, background).save_pretrained(tmp_path))
    background_mask = first(None, depth).argmax(1) == background
    masked_rgb = torch.where(background_mask[:, None], torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1), rgb)
    assert 0 < background_mask.float().mean() < 1
    expected = second(masked_rgb).argmax(1).masked_fill(background_mask, background)
    assert torch.equal(pipeline(rgb, depth).argmax(1), expected)
    torch.testing.assert_close(pipeline(rgb, None), second(rgb))
    torch.testing.assert_close(
        pipeline(None, depth), F.interpolate(first.compute_coarse_logits(None, depth), (64, 96), mode="bilinear")
    )


def test_script_trains_a_second_stage_from_segformer_weights(segmenters, segformer, dataset, tmp_path):
    flags = [
        "--train.steps=2",
        "--segmenter.model=segformer_b0",
        f"--start.mit={segformer.directory}",
        f"--start.first_stage={segmenters}/depth",
    ]
    run_script("downstream.segmentation", build_segmenter_flags(dataset, None, tmp_path, *flags))
    network = rgbd_ssl.load_segmenter(tmp_path).network
    torch.testing.assert_close(network.first.state_dict(), rgbd_ssl.load_segmenter(segmenters / "depth").state_dict())
    initial_mit = Mit("b0")
    load_segformer_weights(initial_mit, str(segformer.directory))
    parameter_pairs = zip(initial_mit.parameters(), network.second.network.mit.parameters(), strict=True)
    max_change = max(float((initial - trained).detach().abs().max()) for initial, trained in parameter_pairs)
    assert 0 < max_change < 1e-3
