"""Starting weights and teachers that timm or transformers saved."""

import json

import pytest
import timm
import torch
import transformers
from helpers import create_inputs, create_tiny_encoder, run_recipe
from safetensors.torch import load_file, save_file

from rgbd_ssl import create_encoder, load_encoder
from rgbd_ssl.encoders import EncoderSettings, resolve_encoder_settings
from rgbd_ssl.errors import InputError
from rgbd_ssl.export.timm import export_timm
from rgbd_ssl.methods.teachers import create_teacher, describe_teacher

VIT_FIELDS = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 64, "patch_size": 8}
DINOV3_FIELDS = VIT_FIELDS | {"intermediate_size": 128, "num_register_tokens": 4}
RESNET_FIELDS = {"depths": [1, 2, 1, 1], "hidden_sizes": [16, 32, 32, 64]}
MEAN = [0.1, 0.2, 0.3]
STD = [0.5, 0.6, 0.7]
TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


def save_transformers_model(directory, model_type, fields, auto_class="AutoModel"):
    model = getattr(transformers, auto_class).from_config(transformers.AutoConfig.for_model(model_type, **fields))
    for parameter in model.parameters():
        parameter.data.add_(0.05 * torch.randn_like(parameter))  # Biases and tokens start at 0.
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(json.dumps({"image_mean": MEAN, "image_std": STD}))
    return (model if auto_class == "AutoModel" else model.base_model).eval()


def normalise_colour(rgb, mean=MEAN, std=STD):
    return (rgb - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)


@pytest.mark.parametrize(
    ("model_type", "fields", "auto_class"),
    [
        ("dinov2", VIT_FIELDS, "AutoModel"),
        ("dinov2", VIT_FIELDS | {"hidden_size": 48, "use_swiglu_ffn": True}, "AutoModelForImageClassification"),
        ("dinov2_with_registers", VIT_FIELDS, "AutoModel"),
        ("dinov3_vit", DINOV3_FIELDS, "AutoModel"),
        ("dinov3_vit", DINOV3_FIELDS | {"use_gated_mlp": True, "hidden_act": "silu"}, "AutoModel"),
        ("vit", VIT_FIELDS | {"intermediate_size": 128}, "AutoModelForImageClassification"),
        ("resnet", RESNET_FIELDS, "AutoModelForImageClassification"),
        ("resnet", RESNET_FIELDS | {"layer_type": "basic"}, "AutoModel"),
    ],
)
@torch.no_grad()
def test_transformers_checkpoint_keeps_its_outputs(model_type, fields, auto_class, tmp_path):
    model = save_transformers_model(tmp_path / "source", model_type, fields, auto_class)
    encoder = load_encoder(create_encoder(str(tmp_path / "source")).save_pretrained(tmp_path / "export"))
    rgb = torch.rand(2, 3, 32, 96)  # Not the native size, so that position embeddings are resampled.
    options = {"interpolate_pos_encoding": True} if model_type == "vit" else {}
    expected = model(normalise_colour(rgb), **options).last_hidden_state
    pooled, final, _ = encoder.encode(rgb, None)
    if model_type == "resnet":
        torch.testing.assert_close(final, expected, **TOLERANCE)
    else:
        torch.testing.assert_close(final.flatten(2).mT, expected[:, -4 * 12 :], **TOLERANCE)
        torch.testing.assert_close(pooled, expected[:, 0], **TOLERANCE)
    assert str(tmp_path) not in (tmp_path / "export" / "config.json").read_text()


def test_checkpoint_takes_encoder_options_and_fewer_blocks(tmp_path):
    model = save_transformers_model(tmp_path, "dinov2", VIT_FIELDS)
    (tmp_path / "README.md").write_text("---\nlicense: mit\n---\n")
    settings = resolve_encoder_settings(EncoderSettings(str(tmp_path), fusion="late_shared", timm_options={"depth": 1}))
    encoder = create_encoder(**vars(settings))
    (block,) = encoder.backbone.get_blocks()
    assert (encoder.config.fusion, encoder.config.licence) == ("late_shared", "mit")
    assert torch.equal(block.norm1.weight, model.encoder.layer[0].norm1.weight)
    with pytest.raises(InputError, match="do not fit the pretrained weights"):
        create_encoder(str(tmp_path), timm_options={"depth": 3})


@pytest.mark.parametrize(("name", "prefix"), [("test_resnet", ""), ("mobilenetv4_conv_small_035", "local-dir:")])
@torch.no_grad()
def test_timm_directory_is_a_student_and_a_teacher(name, prefix, tmp_path):
    model = timm.create_model(name, pretrained_cfg_overlay={"mean": MEAN, "std": STD})
    model(torch.randn(4, 3, 64, 64))  # Changes the batch norm statistics.
    timm.models.save_for_hf(model.eval(), tmp_path, safe_serialization=True)
    rgb = torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)
    expected = model.forward_features(normalise_colour(rgb / 255))
    student = create_encoder(f"{prefix}{tmp_path}").eval()
    torch.testing.assert_close(student(rgb), model.forward_head(expected, pre_logits=True), **TOLERANCE)
    actual = create_teacher(f"{prefix}{tmp_path}", student, 64)(rgb)
    torch.testing.assert_close(actual, (expected, expected.mean((2, 3))), **TOLERANCE)


@pytest.mark.parametrize("kind", ["registers", "swin"])
def test_timm_export_loads_again(kind, tmp_path):
    encoder = create_tiny_encoder(kind)
    export_timm(encoder, tmp_path)
    rgb, _ = create_inputs()
    assert torch.equal(create_encoder(str(tmp_path)).eval().forward_features(rgb), encoder.forward_features(rgb))


def test_hub_id_is_downloaded_and_named_in_the_card(dataset, export, tmp_path, monkeypatch):
    save_transformers_model(tmp_path, "dinov2", VIT_FIELDS)

    def download_file(repo_id, filename, revision, cache_dir):
        assert (repo_id, revision) == ("owner/model", "v1")
        return (tmp_path / filename).resolve(strict=True)

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download_file)
    config = create_encoder("owner/model@v1").config
    assert (config.base_model, config.licence, config.colour_mean) == ("owner/model", "other", MEAN)

    run = run_recipe("distill", dataset, export, tmp_path / "run", anchor__teacher="owner/model@v1", train__steps=1)
    assert "from owner/model, whose licence may also apply" in (run / "encoder/README.md").read_text()


@pytest.mark.parametrize("prefix", ["", "local-dir:"])
def test_local_teacher_is_described_without_its_path(prefix, tmp_path):
    encoder = create_tiny_encoder()
    encoder.config.base_model = "owner/model"
    name = f"{prefix}{encoder.save_pretrained(tmp_path)}"
    assert describe_teacher(name, create_teacher(name, encoder, 64)) == "a model based on owner/model"


def test_unusable_checkpoints_are_rejected(tmp_path):
    save_transformers_model(tmp_path, "vit", VIT_FIELDS | {"intermediate_size": 128})
    fields = json.loads((tmp_path / "config.json").read_text())
    weights = load_file(tmp_path / "model.safetensors")

    def assert_rejected(message, **changes):
        (tmp_path / "config.json").write_text(json.dumps(fields | changes))
        with pytest.raises(InputError, match=message):
            create_encoder(str(tmp_path))

    assert_rejected("model_type must be one of", model_type="bert")
    assert_rejected("hidden_act must be gelu", hidden_act="relu")
    assert_rejected("between 1 and 256", num_hidden_layers=10**6)
    assert_rejected("missing, extra or of another shape", num_hidden_layers=1)
    assert_rejected("model_args may have", architecture="resnet18", model_args={"checkpoint_path": "weights.pt"})
    assert_rejected("incomplete or damaged", architecture="resnet18")
    save_file({name: weights[name] for name in weights if name != "layernorm.bias"}, tmp_path / "model.safetensors")
    assert_rejected(r"such as norm\.bias")
    (tmp_path / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    assert_rejected("pickles are not read")
    (tmp_path / "preprocessor_config.json").unlink()
    assert_rejected("states the colour mean and std")
