import json

import onnxruntime
import pytest
import torch
from helpers import create_tiny_segmenter
from hypothesis import given
from hypothesis import strategies as st
from scipy.signal import correlate

import rgbd_ssl
from rgbd_ssl.export.onnx import export_onnx
from rgbd_ssl.geometry.agreement import MAX_SHIFT, _correlate_edges, compute_tiled_agreement, expand_tiles
from rgbd_ssl.scenes.sets import generate_scene_set
from rgbd_ssl.segmentation import evaluate
from rgbd_ssl.segmentation.gating import apply_gate, calibrate_gate

FRAMES = generate_scene_set("midway", counts=(4, 1))[0]
RGB = torch.stack([frame.rgb for frame in FRAMES])
DEPTH = torch.stack([frame.depth for frame in FRAMES])


@pytest.fixture(scope="module")
def gated_segmenter():
    segmenter = create_tiny_segmenter()
    calibrate_gate(segmenter.config, FRAMES)
    return segmenter


def test_correlation_matches_scipy():
    colour = torch.randn(1, 2, 9 + 2 * MAX_SHIFT, 7 + 2 * MAX_SHIFT)
    depth = torch.randn(1, 2, 9, 7)
    expected = correlate(colour[0], depth[0], "valid")[0]
    assert _correlate_edges(colour, depth)[0].numpy() == pytest.approx(expected, abs=1e-4)


@given(x=st.integers(-7, 7), y=st.integers(-7, 7), scale=st.floats(0.05, 20))
def test_agreement_is_negative_for_shifted_depth_at_any_scale(x, y, scale):
    (score,) = rgbd_ssl.compute_agreement(RGB[:1], scale * DEPTH[:1].roll((y, x), (2, 3)))
    assert score < 0 if max(abs(x), abs(y)) >= 4 else score > 0 or x or y


@given(row=st.integers(0, 3), column=st.integers(0, 3), factor=st.integers(1, 3))
def test_a_tile_scores_the_pixels_that_it_masks(row, column, factor):
    size = (120 * factor, 160 * factor)
    top, left = (10 + 25 * row + 6) * factor, (10 + 35 * column + 8) * factor
    square = (..., slice(top, top + 12 * factor), slice(left, left + 12 * factor))
    rgb, depth = torch.zeros(1, 3, *size), torch.ones(1, 1, *size)
    rgb[square], depth[square] = 1, 0.5
    scores = compute_tiled_agreement(rgb, depth)
    assert scores.tiles[0].nonzero().tolist() == [[row, column]]
    assert expand_tiles(scores.tiles, size)[square].unique().tolist() == pytest.approx(scores.frames.tolist())


def test_gate_removes_only_the_misregistered_part_of_a_frame(gated_segmenter):
    depth = DEPTH.clone()
    depth[..., :36] = DEPTH.roll(5, 2)[..., :36]
    gated_depth, is_rejected = apply_gate(gated_segmenter.config, RGB, depth)
    assert not is_rejected.any()
    assert (gated_depth[..., :36] == 0).float().mean() > 0.5
    assert (gated_depth == depth)[..., 64:].float().mean() > 0.95


def test_gate_rejects_wrong_depth_but_not_darkness(gated_segmenter):
    config = gated_segmenter.config
    assert not apply_gate(config, RGB, DEPTH)[1].any()
    assert torch.equal(apply_gate(config, RGB // 200, DEPTH)[0], DEPTH)
    for depth in (DEPTH.roll(6, 3), 1 + RGB.float().mean(1, keepdim=True) / 255):
        assert not apply_gate(config, RGB, depth)[0].any()


def test_real_frames_separate_from_corruptions_and_a_known_misalignment_passes(shared):
    frames = rgbd_ssl.open_dataset(shared / "nyuv2", "few")[:12]
    rgb, depth = (torch.stack([getattr(frame, name) for frame in frames]) for name in ("rgb", "depth"))
    intact = rgbd_ssl.compute_agreement(rgb, depth)
    for faulty_depth in (depth.roll(13, 3), depth.roll(1, 0)):
        assert (intact[:, None] > rgbd_ssl.compute_agreement(rgb, faulty_depth)).float().mean() > 0.9
    # The colour and depth cameras of 7-Scenes are not registered.
    kitchen = rgbd_ssl.open_dataset(shared / "kitchen")[::4]
    scores = torch.cat([rgbd_ssl.compute_agreement(frame.rgb[None], frame.depth[None]) for frame in kitchen])
    config = create_tiny_segmenter().config
    calibrate_gate(config, kitchen)
    assert scores.median() < 0 and (scores >= config.agreement_range[0]).float().mean() >= 0.9


@torch.no_grad()
def test_rejected_depth_gives_the_colour_result_also_in_onnx(gated_segmenter, tmp_path):
    segmenter = rgbd_ssl.load_segmenter(gated_segmenter.save_pretrained(tmp_path))
    depth = torch.cat([DEPTH[:1], DEPTH[1:2].roll(6, 3)])
    depth[0, ..., :36] = DEPTH[0].roll(5, 1)[..., :36]
    actual = segmenter(RGB[:2] / 255, depth)
    colour_only = segmenter(RGB[:2] / 255, None)
    torch.testing.assert_close(actual[1], colour_only[1], atol=1e-4, rtol=0)
    assert not torch.allclose(actual[0], colour_only[0], atol=1e-3)
    export_onnx(segmenter, tmp_path / "model.onnx", size=(128, 128))
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(None, {"rgb": (RGB[:2] / 255).numpy(), "depth": depth.numpy()})[0] == pytest.approx(
        actual.numpy(), abs=2e-3
    )


def test_evaluation_reports_rejected_frames(gated_segmenter, dataset, monkeypatch, capsys):
    monkeypatch.setattr(gated_segmenter.config, "agreement_range", (50, 60))
    frames = rgbd_ssl.open_dataset(dataset, "val")
    assert evaluate(gated_segmenter, frames)["mIoU"] == pytest.approx(
        evaluate(gated_segmenter, frames, "colour")["mIoU"], abs=0.01
    )
    assert "ignored, in 4 frames" in capsys.readouterr().out


def test_only_a_model_that_can_run_on_colour_alone_has_a_gate(segmenters):
    configs = {
        name: json.loads((segmenters / name / "segmenter/config.json").read_text())["segmenter"]
        for name in ("both", "depth")
    }
    assert configs["both"]["gate"] and configs["both"]["agreement_range"][0] < 0 and not configs["depth"]["gate"]
