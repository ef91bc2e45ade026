import json
import math
import shutil
import subprocess
import sys

import pytest
import timm
import torch
from helpers import TINY, create_inputs, create_tiny_encoder
from safetensors.torch import load_file, save_file

from rgbd_ssl import create_encoder, load_encoder
from rgbd_ssl.encoders import DropoutMix
from rgbd_ssl.encoders.depth_encoding import encode_depth
from rgbd_ssl.geometry.cameras import create_centred_intrinsics

VARIANTS = [
    *((kind, {}) for kind in TINY),
    ("vit", {"fusion": "late_shared"}),
    ("dinov2", {"fusion": "late_separate"}),
    ("swin", {"fusion": "late_separate", "depth_encoding": "inverse"}),
    ("vit", {"dropout_placement": "before_embedding"}),
]


@pytest.mark.parametrize("kind", TINY)
def test_colour_path_matches_timm(kind):
    encoder = create_tiny_encoder(kind)
    rgb, _ = create_inputs(2, 224, 224)
    name, timm_options = TINY[kind]
    size_options = {} if kind in ("swin", "dla") else {"dynamic_img_size": True}
    model = timm.create_model(name, num_classes=0, **timm_options, **size_options)
    model.eval().load_state_dict(encoder.backbone.model.state_dict())
    mean, std = (torch.tensor(model.pretrained_cfg[key]).view(3, 1, 1) for key in ("mean", "std"))
    normalised = (rgb - mean) / std
    torch.testing.assert_close(encoder(rgb, None), model(normalised), atol=1e-4, rtol=1e-4)
    if kind != "dla":  # timm's DLA has no forward_intermediates.
        levels = list(encoder.feature_info.out_indices)
        expected = model.forward_intermediates(normalised, indices=levels, intermediates_only=True)
        torch.testing.assert_close(encoder.forward_intermediates(rgb, None), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", TINY)
@pytest.mark.parametrize("size", [(45, 61), (97, 33), (1, 1)])
def test_feature_map_shapes_match_feature_info_at_any_input_size(kind, size):
    encoder = create_tiny_encoder(kind)
    feature_maps = encoder.forward_intermediates(*create_inputs(1, *size))
    info = encoder.feature_info
    size_divisor = encoder.backbone.size_divisor
    padded_size = [math.ceil(length / size_divisor) * size_divisor for length in size]
    for feature_map, channel_count, stride in zip(feature_maps, info.channels(), info.reduction(), strict=True):
        assert feature_map.shape == (1, channel_count, *(math.ceil(length / stride) for length in padded_size))
    assert encoder.forward_features(*create_inputs(1, *size)).shape == feature_maps[-1].shape


@pytest.mark.parametrize(("kind", "options"), VARIANTS)
def test_missing_dropped_and_all_hole_modalities_are_equivalent(kind, options):
    encoder = create_tiny_encoder(kind, **options)
    rgb, depth = create_inputs(4)
    depth[3] = torch.nan
    keep = torch.tensor([[True, False], [False, True], [True, True], [False, True]])
    sample_inputs = [(rgb[:1], None), (None, depth[1:2]), (rgb[2:3], depth[2:3]), (rgb[3:], None)]
    expected = torch.cat([encoder.forward_features(*pair) for pair in sample_inputs])
    torch.testing.assert_close(encoder.forward_features(rgb, depth, keep=keep), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(encoder(rgb, depth)[2], encoder(rgb, None)[2])


@pytest.mark.parametrize(("kind", "options"), VARIANTS)
def test_every_parameter_gets_a_gradient_and_export_reproduces_outputs(kind, options, tmp_path):
    encoder = create_tiny_encoder(kind, **options).train()
    rgb, depth = create_inputs()
    encoder(rgb, depth, keep=torch.tensor([[True, False]] * 2)).square().sum().backward()
    assert [name for name, parameter in encoder.named_parameters() if parameter.grad is None] == []
    loaded = load_encoder(encoder.save_pretrained(tmp_path))
    assert not loaded.training
    assert len({path.stat().st_mode for path in tmp_path.iterdir()}) == 1
    for pair in ((rgb, depth), (rgb, None), (None, depth)):
        assert torch.equal(loaded(*pair), encoder.eval()(*pair))


def test_input_dtypes_and_default_intrinsics_are_equivalent():
    encoder = create_tiny_encoder()
    rgb, depth = create_inputs()
    rgb_uint8 = (rgb * 255).byte()
    intrinsics = create_centred_intrinsics(45, 61, encoder.config.field_of_view_deg).expand(2, 3, 3)
    torch.testing.assert_close(
        encoder(rgb_uint8, depth.double()), encoder(rgb_uint8 / 255, depth, intrinsics=intrinsics)
    )
    assert not torch.allclose(
        encoder(None, depth), encoder(None, depth, intrinsics=intrinsics * torch.tensor([[3], [3], [1]]))
    )


def test_holes_are_encoded_differently_from_any_depth():
    depth = torch.tensor([0, 0.01, 2.0, 1000]).view(4, 1, 1, 1).expand(4, 1, 8, 8)
    intrinsics = create_centred_intrinsics(8, 8)[None]
    assert encode_depth(depth, intrinsics, "inverse")[:, 0, 4, 4].tolist() == pytest.approx(
        [0, 1 / 1.005, 0.5, 1 / 501]
    )
    encoded = encode_depth(depth, intrinsics, "normals")[..., 4, 4]
    assert encoded[0].tolist() == [0, 0, 0, 1] and not encoded[1:, 3].any()


def test_dropout_mix_matches_its_probabilities_and_never_drops_both():
    keep = DropoutMix().sample_keep_mask(torch.arange(1000) / 1000)
    assert [int((keep == torch.tensor(kept)).all(1).sum()) for kept in ((1, 0), (0, 1), (1, 1))] == [250, 250, 500]
    with pytest.raises(ValueError, match="add up to 1"):
        DropoutMix(0.5, 0.5, 0.5)
    with pytest.raises(ValueError, match="dropout.depth_only must be at least 0, got -0.5"):
        DropoutMix(1.0, -0.5, 0.5)


def test_bf16_approximates_float32():
    encoder = create_tiny_encoder("dinov2")
    rgb, depth = create_inputs()
    expected = encoder.forward_features(rgb, depth)
    with torch.autocast("cpu"):
        assert 0 < (encoder.forward_features(rgb, depth) - expected).norm() < 0.02 * expected.norm()


def test_invalid_inputs_are_rejected():
    encoder = create_tiny_encoder()
    rgb, depth = create_inputs()
    for invalid_inputs in (
        (None, None),
        (rgb * 255, depth),
        (rgb * 4 - 2, None),
        (rgb[0], None),
        (rgb, depth.int()),
        (rgb, depth[..., 1:]),
    ):
        with pytest.raises(ValueError):
            encoder(*invalid_inputs)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("vit_smal_patch16_224", {}, "Did you mean vit_small_patch16_224"),
        ("crossvit_tiny_240", {}, "not supported"),
        ("dla34", {"fusoin": "early"}, "Did you mean fusion"),
        ("dla34", {"timm_options": {"checkpoint_path": "x"}}, "no 'checkpoint_path'"),
    ],
)
def test_invalid_names_and_options_are_rejected(name, options, message):
    with pytest.raises(ValueError, match=message):
        create_encoder(name, pretrained=False, **options)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format_version": 3}, "Upgrade rgbd-ssl"),
        ({"format_version": None}, "not written by rgbd-ssl"),
        ({"depth_weight": 1.0}, "two files of one export"),
        ({"timm_options": TINY["vit"][1] | {"embed_dim": 64}}, "does not fit"),
        ({"name": "hf-hub:someone/something"}, "not a timm model"),
        ({"fusion": "middle"}, "damaged"),
    ],
)
def test_mismatched_config_is_rejected(export, tmp_path, overrides, message):
    config_path = shutil.copytree(export, tmp_path / "copy") / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | overrides))
    with pytest.raises(ValueError, match=message):
        load_encoder(config_path.parent)


def test_damaged_weights_are_rejected(export, tmp_path):
    path = shutil.copytree(export, tmp_path / "copy") / "model.safetensors"
    save_file(dict(list(load_file(export / path.name).items())[1:]), path)
    with pytest.raises(ValueError, match="does not fit"):
        load_encoder(path.parent)
    path.write_bytes((export / path.name).read_bytes()[:-100])
    with pytest.raises(ValueError, match="truncated"):
        load_encoder(path.parent)


def test_save_does_not_overwrite_unrelated_files(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(ValueError, match="another project"):
        create_tiny_encoder().save_pretrained(tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


def test_load_encoder_imports_no_reader_or_training_library(export):
    code = f"""
import sys, rgbd_ssl, rgbd_ssl.cli
assert "torch" not in sys.modules
rgbd_ssl.load_encoder({str(export)!r})
assert not {{"lightly", "datasets", "accelerate", "tensorboard"}} & sys.modules.keys()
packages = "data.readers", "data.decoders", "data.converters", "evaluation", "export", "training"
imported = [name for name in packages if "rgbd_ssl." + name in sys.modules]
assert not imported, imported
"""
    subprocess.run([sys.executable, "-c", code], check=True)
