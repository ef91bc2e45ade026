import numpy as np
import onnxruntime
import pytest
import timm
import torch
from helpers import TINY, create_inputs, create_tiny_encoder

import rgbd_ssl.timm_models
from rgbd_ssl.cli import main
from rgbd_ssl.export.onnx_output import check_onnx_output
from rgbd_ssl.geometry.cameras import create_centred_intrinsics


@pytest.mark.parametrize("kind", ["dinov2", "swin", "dla"])
def test_timm_creates_rgbd_encoders(kind, tmp_path):
    name, timm_options = TINY[kind]
    rgb, depth = create_inputs()
    x = torch.cat([rgb, depth], dim=1)
    assert timm.create_model(f"rgbd_{name}", timm_options=timm_options, num_classes=5, in_chans=4)(x).shape == (2, 5)
    encoder = create_tiny_encoder(kind)
    source = f"local-dir:{encoder.save_pretrained(tmp_path)}"
    assert torch.equal(timm.create_model(source).eval()(x), encoder(rgb, depth))
    pyramid = timm.create_model(source, pretrained=True, features_only=True, out_indices=(-3, -1)).eval()
    torch.testing.assert_close(pyramid(x), encoder.forward_intermediates(rgb, depth)[1::2])
    assert pyramid.feature_info.channels() == [level.shape[1] for level in pyramid(x)]


@pytest.mark.parametrize("kind", ["vit", "registers", "swin", "dla"])
def test_timm_export_loads_without_this_package(kind, tmp_path):
    encoder = create_tiny_encoder(kind)
    rgb, _ = create_inputs(2, 64, 96)
    main(["export", str(encoder.save_pretrained(tmp_path / "encoder")), "--timm", str(tmp_path / "timm")])
    assert "rgbd" not in (tmp_path / "timm/config.json").read_text()
    model = timm.create_model(f"local-dir:{tmp_path / 'timm'}", pretrained=True).eval()
    mean, std = (torch.tensor(timm.data.resolve_model_data_config(model)[key]).view(3, 1, 1) for key in ("mean", "std"))
    rgb = rgb.double()  # Random blocks magnify float32's rounding.
    torch.testing.assert_close(model.double()((rgb - mean) / std), encoder.double()(rgb, None), atol=1e-4, rtol=1e-4)
    with pytest.raises(SystemExit, match="already holds a model"):
        main(["export", str(tmp_path / "encoder"), "--timm", str(tmp_path / "encoder")])


@pytest.mark.parametrize(
    ("kind", "inputs", "input_names"),
    [("dinov2", "both", "rgb depth intrinsics"), ("swin", "depth", "depth"), ("registers", "colour", "rgb")],
)
def test_onnx_matches_torch_at_any_batch_size(kind, inputs, input_names, tmp_path):
    encoder = create_tiny_encoder(kind)
    path = tmp_path / "encoder.onnx"
    arguments = ["--onnx", str(path), "--inputs", inputs, "--size", "45", "61"]
    if "intrinsics" in input_names:
        arguments.append("--intrinsics")
    main(["export", str(encoder.save_pretrained(tmp_path / "encoder")), *arguments])
    check_onnx_output(path)  # A later export may replace it.
    assert str(rgbd_ssl.__path__[0]).encode() not in path.read_bytes()
    session = onnxruntime.InferenceSession(path)
    for batch_size in (1, 5):
        rgb, depth = create_inputs(batch_size)
        depth[0, :, :9] = torch.nan
        depth[1:2] = 0
        intrinsics = create_centred_intrinsics(45, 61, 90).repeat(batch_size, 1, 1)
        tensors = {"rgb": rgb, "depth": depth, "intrinsics": intrinsics}
        feed = {name: tensors[name] for name in input_names.split()}
        outputs = session.run(["pooled", "features"], {name: tensor.numpy() for name, tensor in feed.items()})
        for actual, expected in zip(outputs, (encoder(**feed), encoder.forward_features(**feed)), strict=True):
            np.testing.assert_allclose(actual, expected.detach(), atol=2e-4)


def test_embed_command_matches_the_encoder(dataset, export, tmp_path):
    main(["embed", str(export), str(dataset), str(tmp_path / "a.npz"), "--split", "val", "--side", "48"])
    saved = np.load(tmp_path / "a.npz")
    frame = rgbd_ssl.open_dataset(dataset, "val")[2]
    assert saved["ids"].tolist() == ["0020", "0021", "0022", "0023"]
    expected = rgbd_ssl.load_encoder(export)(frame.rgb[None], frame.depth[None])[0].detach()
    np.testing.assert_allclose(saved["features"][2], expected, atol=1e-3)
