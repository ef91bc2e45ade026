import numpy as np
import pytest
import torch
import transformers
from helpers import create_colour, create_millimetres, save_array
from PIL import Image

from rgbd_ssl import open_dataset
from rgbd_ssl.cli import main


def test_inspect(tmp_path, capsys):
    depth = create_millimetres(2000)
    depth[:, :2] = 0
    for name in ("1", "2", "$x^$"):
        save_array(tmp_path / f"rgb/{name}.png", create_colour())
        save_array(tmp_path / f"depth/{name}.png", depth)
    save_array(tmp_path / "rgb/4.png", create_colour())
    (tmp_path / "rgb/2.png").write_bytes(b"broken")
    main(["inspect", str(tmp_path), "--output", str(tmp_path / "sheet.png")])
    printed = capsys.readouterr().out
    for expected in (
        "3 in 1 recording, 2 read",
        "8×6 (2)",
        "unit mm, median 2.00 m",
        "unit source:   assumed",
        "2 have an assumed field of view of 62°",
        "25.0% of pixels",
        "rgb/4.png",
        "rgb/2.png",
    ):
        assert expected in printed
    assert Image.open(tmp_path / "sheet.png").width == 800


def test_commands_exit_without_a_traceback(tmp_path):
    with pytest.raises(SystemExit, match="^error: Found no colour and depth pairs"):
        main(["inspect", str(tmp_path)])


def save_depth_model(directory, kind):
    backbone = transformers.Dinov2Config(
        hidden_size=16, num_hidden_layers=4, num_attention_heads=2, image_size=28, patch_size=14,
        out_indices=[1, 2, 3, 4], reshape_hidden_states=False,
    )  # fmt: skip
    config = transformers.DepthAnythingConfig(
        backbone_config=backbone, reassemble_hidden_size=16, neck_hidden_sizes=[8, 8, 8, 8], fusion_hidden_size=8,
        head_hidden_size=8, depth_estimation_type=kind, max_depth=20 if kind == "metric" else 1,
        initializer_range=0.15,
    )  # fmt: skip
    model = transformers.DepthAnythingForDepthEstimation(config).eval()
    model.head.conv3.bias.data.fill_(1)
    model.save_pretrained(directory)
    size = {"height": 28, "width": 28}
    transformers.DPTImageProcessor(size=size, keep_aspect_ratio=True, ensure_multiple_of=14).save_pretrained(directory)
    return str(directory)


@pytest.fixture
def photos(tmp_path):
    for seed, name in enumerate(("=a.png", "trip/b.png", "trip/b.jpg")):
        save_array(tmp_path / "photos" / name, np.random.default_rng(seed).integers(0, 255, (28, 42, 3), np.uint8))
    return tmp_path / "photos"


def test_add_depth_matches_the_pipeline_and_resumes(photos, tmp_path, capsys):
    model = save_depth_model(tmp_path / "metric", "metric")
    main(["add-depth", str(photos), "--model", model])
    frames = open_dataset(photos)
    expected = transformers.pipeline("depth-estimation", model, device="cpu")(Image.open(photos / "=a.png"))
    assert (len(frames), frames[0].depth_kind) == (3, "estimated") and frames[0].depth.std() > 0
    torch.testing.assert_close(frames[0].depth[0], expected["predicted_depth"], atol=1e-3, rtol=1e-3)
    assert not any(line.startswith("=") for line in (photos / "frames.csv").read_text().splitlines())
    (photos / "estimated_depth/trip/b.png.tif").unlink()
    main(["add-depth", str(photos), "--model", model])
    assert "for 1 new frames" in capsys.readouterr().out and len(list(open_dataset(photos))) == 3
    with pytest.raises(SystemExit, match="has depth from metric"):
        main(["add-depth", str(photos), "--model", str(tmp_path / "other")])


def test_a_relative_model_is_recorded_and_its_disparity_inverted(photos, tmp_path):
    model = save_depth_model(tmp_path / "relative", "relative")
    main(["add-depth", str(photos), "--model", model])
    main(["pack", str(photos), str(tmp_path / "packed")])
    frame = open_dataset(tmp_path / "packed")[0]
    disparity = transformers.pipeline("depth-estimation", model, device="cpu")(Image.open(photos / "=a.png"))
    assert frame.depth_kind == "relative"
    assert np.corrcoef(1 / frame.depth.flatten(), disparity["predicted_depth"].flatten())[0, 1] > 0.999


def test_add_depth_rejects_measured_depth(dataset):
    with pytest.raises(SystemExit, match="already has depth"):
        main(["add-depth", str(dataset), "--model", str(dataset)])
