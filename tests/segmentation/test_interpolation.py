import re
import shutil

import pytest
import torch
import torch.nn.functional as F
from helpers import create_tiny_encoder, run_script
from hypothesis import given, settings
from hypothesis import strategies as st

import rgbd_ssl
from rgbd_ssl.config.parsing import parse_settings
from rgbd_ssl.segmentation.interpolation import MIN_WEIGHT, estimate_weight
from rgbd_ssl.segmentation.settings import SegmentationSettings, _resolve_interpolation

FRAME_COUNT = 8


def create_cells(seed):
    """Each frame's 40 regions of 5 cells: their class of two, and one-hot labels of which a fifth are wrong."""
    classes = torch.randint(2, (FRAME_COUNT, 40), generator=torch.Generator().manual_seed(seed)).repeat_interleave(5, 1)
    return classes.float(), F.one_hot(classes ^ (torch.arange(200) % 5 == 0)).float()


@settings(max_examples=5)
@given(st.integers(0, 999))
def test_features_that_generalise_keep_the_fine_tuned_weights(seed):
    classes, labels = create_cells(seed)
    assert estimate_weight(list(classes[..., None]), list(labels), torch.ones(2), FRAME_COUNT) >= 0.99


@pytest.mark.parametrize(("frame_count", "expected"), [(2, MIN_WEIGHT), (9, 0.5), (81, 0.9)])
def test_weight_is_the_training_fraction_of_the_error(frame_count, expected):
    """Each region has its own channel, so the error is 0.2 in training and 0.5 elsewhere, for fits on 6 frames."""
    labels = create_cells(0)[1]
    features = torch.eye(FRAME_COUNT * 40).repeat_interleave(5, 0).view(FRAME_COUNT, 200, -1)
    assert estimate_weight(list(features), list(labels), torch.ones(2), frame_count) == pytest.approx(
        expected, abs=0.03
    )


@pytest.mark.parametrize("frame_count", [1, FRAME_COUNT])
def test_too_few_frames_or_no_labels_keep_the_fine_tuned_weights(frame_count):
    features, labels = torch.randn(frame_count, 5, 3), torch.zeros(frame_count, 5, 2)
    assert estimate_weight(list(features), list(labels), torch.ones(2), frame_count) == 1


@pytest.mark.parametrize("value", ["0.25", "auto"])
def test_finished_run_exports_again_with_another_weight(value, segmenters, export, tmp_path, capsys):
    run = shutil.copytree(segmenters / "colour", tmp_path / "run")
    run_script(
        "downstream.segmentation", [f"--config={run}/config.yaml", f"--output={run}", f"--interpolation={value}"]
    )
    weight = int(re.search(r"keeps (\d+)%", capsys.readouterr().out)[1]) / 100
    assert weight == 0.25 or (value == "auto" and MIN_WEIGHT <= weight <= 1)
    expected = rgbd_ssl.load_segmenter(segmenters / "colour").state_dict()
    for name, start in rgbd_ssl.load_encoder(export).state_dict().items():
        expected[f"encoder.{name}"] = weight * expected[f"encoder.{name}"] + (1 - weight) * start
    torch.testing.assert_close(rgbd_ssl.load_segmenter(run).state_dict(), expected)


@pytest.mark.parametrize(
    ("base_model", "flags", "expected"),
    [
        ("dinov2", [], "auto"),
        ("dinov2", ["--inputs=colour"], "auto"),
        ("dinov2", ["--inputs=depth"], 1),
        ("dinov2", ["--adapter.rank=0"], 1),
        ("dinov2", ["--freeze_encoder=true"], 1),
        ("dinov2", ["--start.model=earlier"], 1),
        ("imagenet", [], 1),
        (None, [], 1),
    ],
)
def test_default_applies_only_to_a_dinov2_that_keeps_its_colour_input(base_model, flags, expected):
    encoder = create_tiny_encoder()
    encoder.config.base_model = base_model
    assert _resolve_interpolation(parse_settings(SegmentationSettings, flags), encoder) == expected
