import itertools
import json

import pytest
import torch
from helpers import build_segmenter_flags, create_inputs, run_script
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import rgbd_ssl
from rgbd_ssl.data.classes import Classes
from rgbd_ssl.segmentation.networks.hidanet import BIN_COUNT, compute_depth_bands


def compute_within_class_variance(values, band_indices):
    return sum(
        float(values[band_indices == index].var(correction=0).nan_to_num() * (band_indices == index).sum())
        for index in band_indices.unique()
    )


@given(seed=st.integers(0, 2**31))
@hypothesis_settings(max_examples=8)
def test_depth_bands_minimise_the_variance_within_them(seed):
    levels = torch.randint(BIN_COUNT, (10,), generator=torch.Generator().manual_seed(seed)).float()
    depth = torch.cat([levels, torch.tensor([0.0, BIN_COUNT - 1])])
    bands = compute_depth_bands(depth.view(1, 1, 3, 4))[0].flatten(1)
    thresholds = itertools.combinations(depth.unique(), 2)
    expected = min(
        compute_within_class_variance(depth, (depth > low).long() + (depth > high)) for low, high in thresholds
    )
    assert (bands.sum(0) == 1).all() and compute_within_class_variance(depth, bands.argmax(0)) == pytest.approx(
        expected, abs=1e-2
    )


def test_foreground_merges_every_other_class():
    classes = Classes(["cup", "table", "plate"], [1, 2, 5], 0).merge_foreground("table")
    frame = rgbd_ssl.Frame("", torch.zeros(3, 1, 4), torch.zeros(1, 1, 4), labels=torch.tensor([[0, 1, 2, 5]]))
    assert classes.names == ["table", "foreground"] and classes.encode_labels(frame).tolist() == [[-1, 1, 0, 1]]
    with pytest.raises(ValueError, match="Did you mean table"):
        classes.merge_foreground("tabel")


def test_hidanet_trains_and_scores_its_three_outputs(dataset, tmp_path):
    flags = ["--segmenter.model=hidanet", "--train.steps=2", "--train.batch_size=2", "--segmenter.side=64"]
    run_script("downstream.segmentation", build_segmenter_flags(dataset, None, tmp_path, *flags))
    scores = json.loads((tmp_path / "results.json").read_text())["scores"]
    assert list(scores) == ["both", "depth", "colour"] and scores["both"]["per_class"][1]["name"] == "foreground"
    segmenter = rgbd_ssl.load_segmenter(tmp_path)
    rgb, depth, intrinsics = segmenter.prepare_inputs(*create_inputs(1, 64, 64), None)
    with torch.no_grad():
        colour_output, depth_output, *_ = segmenter.network(None, rgb, depth, intrinsics, None).branches
        torch.testing.assert_close(segmenter.run_network(rgb, None, intrinsics), colour_output)
        torch.testing.assert_close(segmenter.run_network(None, depth, intrinsics), depth_output)
