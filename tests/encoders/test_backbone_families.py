"""Tiny versions of each timm family. RGBD_SSL_FULL_SWEEP=1 trains and exports all of them, which takes minutes."""

import copy
import os

import pytest
import timm
import torch
import transformers
from helpers import TINY, build_segmenter_flags, create_inputs, has_same_weights, run_recipe, run_script
from torch import nn

import rgbd_ssl.transformers_models
from rgbd_ssl import cli, create_encoder, load_encoder
from rgbd_ssl.errors import InputError
from rgbd_ssl.export.onnx import export_onnx
from rgbd_ssl.export.timm import export_timm
from rgbd_ssl.finetuning.continuation import transfer_weights
from rgbd_ssl.formats.migrations import migrate_config, migrate_settings
from rgbd_ssl.modules.pyramid import FeaturePyramid
from rgbd_ssl.segmentation import Segmenter, SegmenterConfig
from rgbd_ssl.training.optimisers import OptimiserSettings, apply_schedules, create_optimiser
from rgbd_ssl.training.settings import RunSettings
from rgbd_ssl.training.state import collect_state, load_state, save_state
from rgbd_ssl.training.task import Progress, Task

VIT_OPTIONS = {"embed_dim": 32, "depth": 2, "num_heads": 2}
SWIN_OPTIONS = {"embed_dim": 8, "depths": [1, 1, 1, 2], "num_heads": [1, 1, 2, 2]}
FAMILIES = {
    "dinov3": ("vit_small_patch16_dinov3", VIT_OPTIONS),
    "eva02": ("eva02_tiny_patch14_224", VIT_OPTIONS),
    "convnext": ("convnext_atto", {"depths": [1, 1, 1, 1], "dims": [8, 8, 16, 16]}),
    "resnet": ("resnet18", {"layers": [1, 1, 1, 1], "channels": [8, 8, 16, 16]}),
    "efficientnet": ("test_efficientnet", {}),
    "mobilenetv4": ("mobilenetv4_conv_small_035", {}),
    "swinv2": ("swinv2_tiny_window8_256", SWIN_OPTIONS),
    "hiera": ("hiera_tiny_224", {"embed_dim": 8, "stages": [1, 1, 1, 1]}),
    "beit": ("beit_base_patch16_224", VIT_OPTIONS | {"img_size": 32}),  # It accepts one input size.
}
SWEPT_FAMILIES = list(FAMILIES) if os.environ.get("RGBD_SSL_FULL_SWEEP") else ["eva02", "resnet"]
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def create_family_encoder(family, **options):
    name, timm_options = FAMILIES[family]
    return randomise_scales(create_encoder(name, pretrained=False, timm_options=timm_options, **options))


@torch.no_grad()
def randomise_scales(encoder):
    """Layer scales and some norms start near 0, and default batch norm statistics let activations vanish."""
    for name, parameter in encoder.named_parameters():
        if parameter.ndim == 1 and not name.endswith("bias"):
            parameter.uniform_(0.5, 1)
    for module in encoder.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 0.9
    encoder.train()(*create_inputs(4, 64, 64))
    return encoder.eval()


def create_reference(encoder, **options):
    model = timm.create_model(encoder.config.name, num_classes=0, **encoder.config.timm_options | options).eval()
    model.load_state_dict(encoder.backbone.model.state_dict())
    return model


def normalise_colour(rgb, model):
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    return (rgb - mean) / std


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_colour_path_matches_timm(family):
    encoder = create_family_encoder(family)
    model = create_reference(encoder)
    size = encoder.config.timm_options.get("img_size", model.pretrained_cfg["input_size"][1])
    rgb = torch.rand(2, 3, size, size)
    image = normalise_colour(rgb, model)
    torch.testing.assert_close(encoder(rgb), model(image), **TOLERANCE)
    expected = model.forward_intermediates(image, indices=encoder.backbone.default_levels, intermediates_only=True)
    torch.testing.assert_close(encoder.forward_intermediates(rgb), expected, **TOLERANCE)
    final = model.forward_features(image)
    actual = encoder.forward_features(rgb).flatten(2).mT
    if final.ndim == 4:
        final = final.flatten(1, 2) if family == "swinv2" else final.flatten(2).mT
    torch.testing.assert_close(actual, final[:, -actual.shape[1] :], **TOLERANCE)


@pytest.mark.parametrize("family", FAMILIES)
def test_any_size_dropout_gradients_and_saving(family, tmp_path):
    encoder = create_family_encoder(family, fusion="late_separate" if family in ("eva02", "convnext") else "early")
    rgb, depth = create_inputs(3, 45, 70)
    keep = torch.tensor([[True, False], [False, True], [True, True]])
    actual = encoder.forward_features(rgb, depth, keep=keep)
    assert actual.shape == (3, encoder.num_features, -(-45 // encoder.stride), -(-70 // encoder.stride))
    loaded = load_encoder(encoder.save_pretrained(tmp_path)).train()  # Batch norms stay frozen.
    pairs = [(rgb[:1], None), (None, depth[1:2]), (rgb[2:], depth[2:])]
    expected = torch.cat([loaded.forward_features(*pair) for pair in pairs])
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)
    check_trainable_parameters(encoder, rgb, depth)


def check_trainable_parameters(encoder, rgb, depth):
    """DistributedDataParallel needs a gradient for exactly the parameters that the pyramid leaves trainable."""
    pyramid = FeaturePyramid(encoder, 8)
    parameters = dict(encoder.named_parameters())
    trainable_names = {name for name, parameter in parameters.items() if parameter.requires_grad}
    feature_maps = pyramid(encoder.requires_grad_().forward_intermediates(rgb, depth, indices=pyramid.layers))
    sum(feature_map.sum() for feature_map in feature_maps).backward()
    assert {name for name, parameter in parameters.items() if parameter.grad is not None} == trainable_names


@pytest.mark.parametrize(
    ("name", "timm_options"),
    [
        ("xcit_nano_12_p16_224", {"depth": 4, "embed_dim": 32}),  # Its class token is registered first and runs last.
        ("hrnet_w18_small", {}),  # Its maps come from modules that are registered after the last stage.
    ],
)
def test_pyramid_freezes_unused_parameters_in_any_module_order(name, timm_options):
    encoder = create_encoder(name, pretrained=False, timm_options=timm_options)
    check_trainable_parameters(encoder, *create_inputs(2, 64, 64))


def test_finding_unused_parameters_has_no_side_effects():
    encoder = create_family_encoder("convnext", drop_path=0.5).requires_grad_(False)
    random_state = torch.get_rng_state()
    with torch.inference_mode():
        unused_parameters = encoder.find_unused_by([2])
    model = encoder.backbone.model
    assert set(unused_parameters) == {*model.stages[3].parameters(), *model.head.parameters()}
    assert torch.equal(torch.get_rng_state(), random_state)
    assert not any(module.training for module in encoder.modules())
    assert not any(parameter.requires_grad for parameter in encoder.parameters())


@pytest.mark.parametrize("family", ["eva02", "resnet", "hiera"])
def test_checkpointing_keeps_gradients_and_statistics(family):
    expected = create_family_encoder(family).train()
    actual = copy.deepcopy(expected)
    actual.set_grad_checkpointing()
    inputs = create_inputs()
    saved_counts = []
    for encoder in (actual, expected):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda tensor, saved=saved: saved.append(1) or tensor, lambda x: x
        ):
            loss = encoder(*inputs).pow(3).sum()
        loss.backward()
        saved_counts.append(len(saved))
    assert saved_counts[0] < saved_counts[1] / 2
    torch.testing.assert_close(actual.state_dict(), expected.state_dict())
    torch.testing.assert_close(*([parameter.grad for parameter in model.parameters()] for model in (actual, expected)))


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_auto_model_and_timm_export_keep_the_outputs(family, tmp_path):
    encoder = create_family_encoder(family)
    rgb, depth = create_inputs(1, 64, 64)
    model = transformers.AutoModel.from_pretrained(encoder.save_pretrained(tmp_path / "encoder"))
    torch.testing.assert_close(model(rgb, depth).last_hidden_state, encoder.forward_features(rgb, depth), **TOLERANCE)
    export_timm(encoder, tmp_path / "timm")
    torch.testing.assert_close(create_encoder(str(tmp_path / "timm")).eval()(rgb), encoder(rgb), **TOLERANCE)


def test_continued_segmenter_freezes_the_unused_parameters_of_a_loaded_encoder(tmp_path):
    config = SegmenterConfig(side=64, width=8, class_names=["cup", "wall"], label_values=[0, 1])
    start = rgbd_ssl.load_segmenter(Segmenter(create_family_encoder("convnext"), config).save_pretrained(tmp_path))
    segmenter = Segmenter(start.encoder, config).train()
    transfer_weights(start, segmenter)
    segmenter(*create_inputs()).sum().backward()
    assert all(parameter.requires_grad == (parameter.grad is not None) for parameter in segmenter.parameters())


@pytest.mark.parametrize("family", SWEPT_FAMILIES)
def test_pretraining_downstream_tasks_and_onnx(family, dataset, export, tmp_path):
    start = create_family_encoder(family).save_pretrained(tmp_path / "start")
    run = run_recipe(
        "distill", dataset, start, tmp_path / "run", anchor__teacher=export, train__steps=2, views__size=64
    )
    (tmp_path / "encoder").symlink_to(start)
    assert not has_same_weights(run, tmp_path)
    short_run = ["--train.steps=2", "--train.batch_size=2", "--train.precision=no", "--optimiser.lr=1e-4"]
    run_script("downstream.segmentation", build_segmenter_flags(dataset, run / "encoder", tmp_path / "seg", *short_run))
    cli.main(["scenes", str(tmp_path / "boxes"), "--count=2", "--size", "48", "64"])
    flags = [f"--data.path={tmp_path}/boxes/Omni3D", f"--encoder.name={run}/encoder", f"--output={tmp_path}/cube"]
    flags += ["--detector.side=48", "--detector.width=16", "--detector.hidden=16", "--detector.rois=16"]
    run_script("downstream.cube_rcnn", [*flags, "--detector.proposals=16", *short_run])
    rgb, depth = create_inputs(1)
    assert rgbd_ssl.load_segmenter(tmp_path / "seg")(rgb, depth).isfinite().all()
    assert len(rgbd_ssl.load_detector(tmp_path / "cube")(rgb, depth, torch.eye(3))) == 1
    # The export compares onnxruntime's outputs with torch's.
    assert export_onnx(load_encoder(run), tmp_path / "encoder.onnx", size=(64, 96)) == (64, 96)


@pytest.mark.parametrize(("family", "size"), [("eva02", (42, 70)), ("hiera", (64, 96))])
@torch.no_grad()
def test_other_input_size_matches_timm_built_for_it(family, size):
    encoder = create_family_encoder(family)
    model = timm.create_model(encoder.config.name, num_classes=0, img_size=size, **FAMILIES[family][1]).eval()
    encoder.backbone.model.pos_embed.fill_(0.1)  # A constant is the same after any resampling.
    model.pos_embed.fill_(0.1)
    model.load_state_dict(encoder.backbone.model.state_dict() | {"pos_embed": model.pos_embed})
    rgb = torch.rand(1, 3, *size)
    expected = model.forward_intermediates(normalise_colour(rgb, model), intermediates_only=True)
    torch.testing.assert_close(encoder.forward_intermediates(rgb), expected, **TOLERANCE)


@torch.no_grad()
def test_fixed_size_model_runs_on_tiles():
    encoder = create_family_encoder("beit")
    rgb = torch.rand(2, 3, 64, 96)
    tiles = [[rgb[..., top : top + 32, left : left + 32] for left in (0, 32, 64)] for top in (0, 32)]
    expected = torch.cat([torch.cat([encoder.forward_features(tile) for tile in row], 3) for row in tiles], 2)
    torch.testing.assert_close(encoder.forward_features(rgb), expected, **TOLERANCE)
    torch.testing.assert_close(encoder(rgb), sum(encoder(tile) for row in tiles for tile in row) / 6, **TOLERANCE)


@torch.no_grad()
def test_rotary_window_attention_matches_the_window_alone():
    encoder = create_family_encoder("dinov3")
    model = encoder.backbone.model
    model.cls_token = None  # Prefix tokens have no position, so attention to them is not relative.
    model.reg_token = None
    for module in (model, *(block.attn for block in model.blocks)):
        module.num_prefix_tokens = 0
    encoder.backbone.window_sizes = {0: 2}
    rgb = torch.rand(1, 3, 32, 64)
    (actual,) = encoder.forward_intermediates(rgb, indices=[0])
    tokens = model.patch_embed(normalise_colour(rgb, model))[:, :, 2:].flatten(1, 2)
    rope = model.rope.get_embed(shape=(2, 4)).unflatten(0, (2, 4))[:, 2:].flatten(0, 1)
    torch.testing.assert_close(actual[..., 2:].flatten(2).mT, model.blocks[0](tokens, rope=rope), **TOLERANCE)


@pytest.mark.parametrize(
    ("name", "size"),
    [(TINY["swin"][0], (448, 448)), (TINY["swin"][0], (224, 448)), ("swinv2_tiny_window8_256", (256, 512))],
)
@torch.no_grad()
def test_swin_shifts_its_last_stage_like_timm_built_for_that_size(name, size, tmp_path):
    encoder = randomise_scales(create_encoder(name, pretrained=False, timm_options=SWIN_OPTIONS))
    rgb = torch.rand(1, 3, *size)
    model = create_reference(encoder, img_size=size)
    shifted = encoder.forward_features(rgb)
    expected = model.forward_features(normalise_colour(rgb, model)).permute(0, 3, 1, 2)
    torch.testing.assert_close(shifted, expected, **TOLERANCE)

    encoder.config.shift_last_stage = False
    unshifted = load_encoder(encoder.save_pretrained(tmp_path)).forward_features(rgb)
    model = create_reference(encoder, strict_img_size=False)
    expected = model.forward_features(normalise_colour(rgb, model)).permute(0, 3, 1, 2)
    torch.testing.assert_close(unshifted, expected, **TOLERANCE)
    assert not torch.allclose(shifted, unshifted, **TOLERANCE)
    with pytest.raises(InputError, match="cannot change"):
        create_encoder(str(tmp_path), shift_last_stage=True)


def test_stored_swins_and_their_runs_do_not_shift():
    assert migrate_config({}, "encoder", 1)["shift_last_stage"] is False
    assert migrate_settings({"encoder.name": TINY["swin"][0]}, 2)["encoder.shift_last_stage"] is False


def test_batch_norm_statistics_are_frozen_for_trained_weights(tmp_path):
    name, timm_options = FAMILIES["resnet"]
    untrained = create_encoder(name, pretrained=False, timm_options=timm_options)
    directory = str(untrained.save_pretrained(tmp_path))
    encoders = [untrained, create_encoder(directory), create_encoder(directory, freeze_batch_norm=False)]
    for encoder in encoders:
        encoder(*create_inputs())
    assert [int(encoder.backbone.model.bn1.num_batches_tracked) for encoder in encoders] == [1, 0, 1]


@pytest.mark.parametrize(
    ("family", "std", "expected"),
    [("resnet", 0.001, 1e-4), ("resnet", 0.1, 5e-4), ("resnet", 1, 1e-3), ("convnext", 1, 1e-4)],
)
def test_default_lr_follows_the_weights_before_batch_norms(family, std, expected):
    encoder = create_family_encoder(family)
    for parameter in encoder.parameters():
        nn.init.normal_(parameter, std=std)
    assert RunSettings().get_default_lr(encoder) == expected


class EncoderTask(Task):
    def __init__(self, encoder):
        super().__init__()
        self.encoder = encoder

    def forward(self, batch):
        return self.encoder(*batch).square().mean(), {}


def test_layer_decay_and_resuming_with_channels_last_weights(tmp_path):
    tasks = [EncoderTask(create_family_encoder("resnet")) for _ in range(2)]
    settings = OptimiserSettings(lr=0.01, layer_decay=0.5, warmup=0)
    optimisers = [create_optimiser(task, settings) for task in tasks]
    lrs = {parameter: group["peak_lr"] for group in optimisers[0].param_groups for parameter in group["params"]}
    model = tasks[0].encoder.backbone.model
    layers = [model.conv1, model.bn1, model.layer1[0].conv1, model.layer4[0].conv1]
    assert [lrs[layer.weight] for layer in layers] == [0.01 / 16, 0.01 / 16, 0.01 / 8, 0.01]
    batch = create_inputs()

    def run_step(index):
        apply_schedules(optimisers[index], settings, Progress(0, 10))
        optimisers[index].zero_grad()
        tasks[index](batch)[0].backward()
        optimisers[index].step()

    run_step(0)
    save_state(tmp_path / "state.safetensors", collect_state(tasks[0], optimisers[0]), {})
    load_state(tmp_path / "state.safetensors", tasks[1], optimisers[1])
    run_step(0)
    run_step(1)
    torch.testing.assert_close(tasks[1].state_dict(), tasks[0].state_dict(), atol=0, rtol=0)


def test_generic_backbone_compiles_to_one_graph():
    encoder = create_family_encoder("resnet")
    inputs = create_inputs()
    torch.testing.assert_close(torch.compile(encoder, backend="eager", fullgraph=True)(*inputs), encoder(*inputs))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("tresnet_m", {"timm_options": {"layers": [1, 1, 1, 1]}}, "not a convolution of the three colour channels"),
        ("dla46_c", {"drop_path": 0.1}, "has no drop path"),
        ("test_resnet", {"timm_options": {"depth": 2}}, "depth"),
        ("resnet18", {"timm_options": {"layers": "many"}}, "must be between 1 and 256"),
    ],
)
def test_unsupported_models_and_options_are_rejected(name, options, message):
    with pytest.raises(InputError, match=message):
        create_encoder(name, pretrained=False, **options)
