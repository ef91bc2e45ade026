"""The encoder behind the interfaces of timm and transformers."""

import importlib
import json
import shutil
import sys

import pytest
import timm
import torch
import transformers
from helpers import ROOT, TINY, create_inputs, create_tiny_encoder
from timm.optim import create_optimizer_v2

import rgbd_ssl.timm_models
import rgbd_ssl.transformers_models
from rgbd_ssl.errors import InputError
from rgbd_ssl.export import export_timm

MODELS = {"vit": TINY["vit"], "swin": TINY["swin"], "convnext": ("test_convnext", {}), "resnet": ("test_resnet", {})}


def create_wrapper(kind, **options):
    name, timm_options = MODELS[kind]
    return timm.create_model("rgbd_encoder", backbone=name, timm_options=timm_options, num_classes=5, **options).eval()


@pytest.mark.parametrize("fusion", ["early", "late_shared"])
@pytest.mark.parametrize("kind", MODELS)
@torch.no_grad()
def test_head_of_features_equals_forward(kind, fusion):
    model = create_wrapper(kind, fusion=fusion)
    x = torch.cat(create_inputs(2, 32, 64), dim=1)
    final, feature_maps = model.forward_intermediates(x)
    assert [level.shape[1] for level in feature_maps] == [level["num_chs"] for level in model.feature_info.info]
    for features in (final, model.forward_features(x)):
        torch.testing.assert_close(model.forward_head(features), model(x))
    torch.testing.assert_close(model.forward_head(final, pre_logits=True), model.encoder(x[:, :3], x[:, 3:]))
    if kind == "swin" or (kind != "vit" and fusion == "early"):
        torch.testing.assert_close(model.forward_head(final.clone()), model(x))
    else:
        with pytest.raises(InputError, match="needs the tensor that forward_features returned"):
            model.forward_head(final.clone())


@pytest.mark.parametrize("options", [{}, {"indices": 1}, {"indices": [0, -1], "norm": True}, {"output_fmt": "NLC"}])
def test_intermediates_match_timm_on_colour(options):
    model = create_wrapper("vit")
    encoder = model.encoder
    rgb, depth = create_inputs(2, 32, 48)
    normalised = (rgb - encoder.colour_mean) / encoder.colour_std
    expected = encoder.backbone.model.forward_intermediates(normalised, intermediates_only=True, **options)
    actual = model.forward_intermediates(torch.cat([rgb, 0 * depth], dim=1), intermediates_only=True, **options)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def get_optimiser_settings(model):
    """(learning rate scale, weight decay) by parameter name."""
    groups = create_optimizer_v2(model, "adamw", lr=1, weight_decay=0.1, layer_decay=0.5).param_groups
    settings = {tensor: (group["lr_scale"], group["weight_decay"]) for group in groups for tensor in group["params"]}
    return {name: settings[parameter] for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("kind", MODELS)
def test_layer_decay_matches_the_plain_timm_model(kind):
    name, timm_options = MODELS[kind]
    model = create_wrapper(kind, fusion="late_separate")
    expected = get_optimiser_settings(timm.create_model(name, num_classes=5, **timm_options))
    actual = get_optimiser_settings(model)
    first_scale = min(expected.values())[0]
    assert first_scale < 0.2 and (actual.pop("head.weight"), actual.pop("head.bias")) == ((1, 0.1), (1, 0))
    for parameter_name, settings in actual.items():
        if parameter_name.startswith("encoder.depth_embedding."):
            assert settings[0] == first_scale
        else:
            assert settings == expected[parameter_name.partition("backbone.model.")[2]]


def test_encoder_has_layer_decay_groups_itself():
    settings = get_optimiser_settings(create_tiny_encoder())
    assert settings["backbone.model.pos_embed"] == (0.25, 0) and settings["depth_embedding.proj.weight"] == (0.25, 0.1)


def test_auto_model_matches_load_encoder(export, tmp_path):
    encoder = rgbd_ssl.load_encoder(export)
    model = transformers.AutoModel.from_pretrained(export)
    rgb, depth = create_inputs()
    output = model(torch.cat([rgb, depth], dim=1), output_hidden_states=True)
    assert not model.training and model.config.hidden_size == 32
    assert torch.equal(output.last_hidden_state, encoder.forward_features(rgb, depth))
    torch.testing.assert_close(output.pooler_output, encoder(rgb, depth))
    torch.testing.assert_close(list(output.hidden_states), encoder.forward_intermediates(rgb, depth))
    assert torch.equal(model(depth=depth, return_dict=False)[0], encoder.forward_features(None, depth))
    model.save_pretrained(tmp_path)
    assert torch.equal(rgbd_ssl.load_encoder(tmp_path)(rgb), encoder(rgb))


def test_auto_model_applies_or_rejects_each_option(export, tmp_path):
    model = transformers.AutoModel.from_pretrained(export, dtype="bfloat16", device_map="cpu")
    assert model(*create_inputs()).pooler_output.dtype == torch.bfloat16
    for options, message in (({"fusion": "late_shared"}, "cannot change"), ({"variant": "fp16"}, "variant")):
        with pytest.raises(InputError, match=message):
            transformers.AutoModel.from_pretrained(export, **options)
    config_path = shutil.copytree(export, tmp_path / "edited") / "config.json"
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | {"depth_weight": 1}))
    with pytest.raises(InputError, match="not saved with this config"):
        transformers.AutoModel.from_pretrained(config_path.parent)


def test_auto_model_reproduces_the_outputs_of_earlier_releases(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [str(ROOT / "tests/formats"), *sys.path])
    files = importlib.import_module("fixture_files")
    rgb, depth, intrinsics = files.create_inputs()
    for name in ("encoder_vit", "encoder_swin", "encoder_late_separate"):
        for fixture in files.read_fixtures(files.FIXTURE_DIRECTORY / f"{name}.json"):
            directory = files.write_export(fixture, tmp_path / name / fixture["commits"][0])
            output = transformers.AutoModel.from_pretrained(directory)(rgb, depth, intrinsics)
            for key, tensor in (("both.pooled", output.pooler_output), ("both.features", output.last_hidden_state)):
                assert files.summarise_tensor(tensor) == pytest.approx(fixture["outputs"][key], rel=1e-4, abs=1e-4)


def test_auto_model_still_loads_plain_timm_checkpoints(tmp_path):
    encoder = create_tiny_encoder()
    export_timm(encoder, tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path)
    rgb, _ = create_inputs(2, 32, 32)
    actual = model((rgb - encoder.colour_mean) / encoder.colour_std).pooler_output
    assert type(model) is transformers.TimmWrapperModel
    torch.testing.assert_close(actual, encoder(rgb), atol=1e-4, rtol=1e-4)
    config = transformers.AutoConfig.for_model("timm_wrapper", architecture="test_vit")
    assert type(transformers.AutoModel.from_config(config)) is transformers.TimmWrapperModel


def test_gradient_checkpointing_keeps_gradients_and_saves_fewer_tensors(export):
    x = torch.cat(create_inputs(), dim=1)

    def compute_gradient(model):
        saved_sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved_sizes.append(t.numel()) or t, lambda t: t):
            output = model(x)
        loss = getattr(output, "pooler_output", output)[:, 0].sum()
        return torch.autograd.grad(loss, model.encoder.depth_embedding.proj.weight), sum(saved_sizes)

    wrapper = timm.create_model(f"local-dir:{export}")
    expected, saved_size = compute_gradient(wrapper)
    wrapper.set_grad_checkpointing()
    auto_model = transformers.AutoModel.from_pretrained(export)
    auto_model.gradient_checkpointing_enable()
    for model in (wrapper, auto_model):
        actual, checkpointed_size = compute_gradient(model)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        assert checkpointed_size < saved_size
