from dataclasses import dataclass, field
from unittest import mock

import pytest
import timm
import torch
from helpers import TINY, create_inputs, create_tiny_encoder, create_tiny_segmenter

import rgbd_ssl.timm_models  # noqa: F401
from rgbd_ssl import create_encoder, load_encoder
from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.detection.config import DetectorConfig
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.encoders import EncoderSettings, resolve_encoder_settings
from rgbd_ssl.encoders import inputs as input_checks
from rgbd_ssl.errors import InputError
from rgbd_ssl.export.onnx import export_onnx
from rgbd_ssl.segmentation.config import SegmenterConfig
from rgbd_ssl.segmentation.segmenter import Segmenter


def test_every_model_rejects_float_millimetres():
    rgb, depth = create_inputs()
    detector = Detector(
        create_tiny_encoder(), DetectorConfig(side=48, width=8, hidden=8, class_names=["cup"], category_ids=[1])
    )
    comparison_model = Segmenter(None, SegmenterConfig("segformer_b0", 32, class_names=["cup"], label_values=[0]))
    sparse_millimetres = 1000 * depth * (torch.rand_like(depth) < 0.2)
    for model in (create_tiny_encoder(), create_tiny_segmenter(), comparison_model, detector):
        for millimetres in (
            1000 * depth,
            sparse_millimetres,
            torch.full_like(depth, 1500),
            300 + 500 * torch.rand_like(depth),
        ):
            with pytest.raises(InputError, match="depth must be in metres"):
                model(rgb, millimetres, torch.eye(3))


@pytest.mark.parametrize("value", [0, torch.nan, torch.inf, 655.35, 1000, 65504, 1e10])
def test_outdoor_depth_with_sky_or_holes_is_accepted(value):
    depth = torch.linspace(390, 5, 48).view(1, 1, 48, 1).repeat(2, 1, 1, 64)
    depth[:, :, :36] = value
    depth[1] = value
    assert create_tiny_encoder()(None, depth).isfinite().all()


def test_accelerator_checks_each_input_range_once(monkeypatch):
    monkeypatch.setattr(input_checks, "can_read_values", lambda _: True)
    check_depth_range = mock.Mock(side_effect=[InputError("millimetres"), None])
    monkeypatch.setattr(input_checks, "_check_depth_range", check_depth_range)
    checker = input_checks.RangeChecker()
    depth = torch.empty(1, 1, 8, 8, device="meta")
    with pytest.raises(InputError):
        checker.check_ranges(None, depth)
    for _ in range(3):
        checker.check_ranges(None, depth)
    assert check_depth_range.call_count == 2


@pytest.mark.parametrize(
    "keep", [torch.ones(2, 2), torch.ones(2).bool(), torch.ones(2, 3).bool(), torch.ones(3, 2) > 0]
)
def test_malformed_keep_is_rejected(keep):
    with pytest.raises(InputError, match="keep must be bool"):
        create_tiny_encoder()(*create_inputs(), keep=keep)


def test_region_keep_requires_early_fusion():
    with pytest.raises(InputError, match="needs early fusion, got late_shared"):
        create_tiny_encoder(fusion="late_shared")(*create_inputs(), keep=torch.ones(2, 2, 3, 3, dtype=torch.bool))


def test_explicit_option_must_match_the_export(tmp_path):
    name = str(create_tiny_encoder(fusion="late_shared").save_pretrained(tmp_path))
    settings = EncoderSettings(name, pretrained=False)
    resolved = resolve_encoder_settings(settings)
    assert (settings.fusion, resolved.fusion, resolved.timm_options) == (None, "late_shared", TINY["vit"][1])
    for variant in (settings, resolved):
        torch.testing.assert_close(create_encoder(**vars(variant)).state_dict(), load_encoder(name).state_dict())
    for options in ({"fusion": "early"}, {"timm_options": {"depth": 1}}):
        with pytest.raises(InputError, match="cannot change"):
            create_encoder(name, **options)
        with pytest.raises(InputError, match="cannot change"):
            resolve_encoder_settings(EncoderSettings(name, **options))
        with pytest.raises(InputError, match="cannot change"):
            timm.create_model(f"local-dir:{name}", **options)


def test_flag_leaves_other_fields_unset():
    @dataclass(frozen=True)
    class Settings:
        encoder: EncoderSettings = field(default_factory=EncoderSettings)

    for flag in ("--encoder.timm_options.depth=6", "--encoder.timm_options={depth: 6}"):
        settings = parse_settings(Settings, [flag]).encoder
        assert settings.get_explicit_options() == {"timm_options": {"depth": 6}}
    resolved = resolve_encoder_settings(settings)
    assert (resolved.fusion, resolved.depth_weight) == ("early", 0.1)


def test_inapplicable_options_are_rejected(export, tmp_path):
    source = f"local-dir:{export}"
    for name, value in (("pretrained_cfg_overlay", {"file": "a"}), ("out_indices", (0,)), ("backbone", "dla34")):
        with pytest.raises(InputError, match=name):
            timm.create_model(source, **{name: value})
    with pytest.raises(InputError, match="Did you mean depths"):
        create_encoder(TINY["swin"][0], pretrained=False, timm_options={"depth": 2})
    with pytest.raises(InputError, match="needs a Hub id"):
        load_encoder(export, revision="main")
    with pytest.raises(InputError, match="cannot take depth"):
        export_onnx(create_tiny_segmenter(inputs="colour"), tmp_path / "model.onnx", "depth")


@pytest.mark.parametrize("name", ["vit_small_patch16_18x2_224", "vit_base_patch16_xp_224", "vit_base_patch16_rpn_224"])
def test_other_block_types_match_timm(name, tmp_path):
    timm_options = TINY["vit"][1]
    encoder = create_encoder(name, pretrained=False, timm_options=timm_options).eval()
    reference = timm.create_model(name, num_classes=0, **timm_options).eval()
    reference.load_state_dict(encoder.backbone.model.state_dict())
    rgb, depth = create_inputs(2, 32, 32)
    expected = reference((rgb - encoder.colour_mean) / encoder.colour_std)
    torch.testing.assert_close(load_encoder(encoder.save_pretrained(tmp_path))(rgb), expected, atol=1e-4, rtol=1e-4)
    config = SegmenterConfig(side=32, width=8, adapter_rank=2, class_names=["cup"], label_values=[0])
    assert Segmenter(encoder, config)(None, depth).isfinite().all()


def test_reduced_depth_keeps_the_first_pretrained_blocks(tmp_path, monkeypatch):
    name = "test_vit"
    weights = timm.create_model(name).state_dict()
    download = mock.Mock(side_effect=lambda *_, **__: dict(weights))
    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", download)
    model = create_encoder(name, timm_options={"depth": 2}, cache_dir=tmp_path).backbone.model
    assert len(model.blocks) == 2 and download.call_args.kwargs["cache_dir"] == tmp_path
    assert all(torch.equal(tensor, weights[key]) for key, tensor in model.state_dict().items())
    for options in ({"depth": 7}, {"embed_dim": 32}, {"num_heads": 4}):
        with pytest.raises(InputError, match="do not fit the pretrained weights"):
            create_encoder(name, timm_options=options)
