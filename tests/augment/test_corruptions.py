from dataclasses import fields, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rgbd_ssl.augment import Views
from rgbd_ssl.augment.corruptions import RANDOM_VALUE_COUNT, CorruptionSettings, apply_corruptions
from rgbd_ssl.augment.occlusion import AREA_FRACTIONS, occlude_view, paste_occluder, sample_occlusion_mask
from rgbd_ssl.augment.views import METHOD_RANDOM_VALUE_COUNT
from rgbd_ssl.scenes import SceneFrames

VIEW, SOURCE = SceneFrames(2, (48, 64))
NO_CORRUPTIONS = CorruptionSettings(**{setting.name: 0 for setting in fields(CorruptionSettings)})


@given(st.integers(0, 999), st.floats(0.01, 10))
def test_occluder_is_a_labelled_copy_in_front_of_the_view_at_any_scale(seed, scale):
    view = replace(VIEW, depth=scale * VIEW.depth)
    mask = sample_occlusion_mask(view.size, np.random.default_rng(seed))
    occluded = occlude_view(view, SOURCE, np.random.default_rng(seed))
    assert AREA_FRACTIONS[0] / 2 < mask.float().mean() < AREA_FRACTIONS[1] + 0.05
    for region, expected in ((mask[0], SOURCE), (~mask[0], view)):
        assert torch.equal(occluded.rgb[:, region], expected.rgb[:, region])
        assert torch.equal(occluded.labels[region], expected.labels[region])
    assert torch.equal(occluded.depth[~mask], view.depth[~mask])
    factors = (occluded.depth / SOURCE.depth)[mask]
    assert factors.max() / factors.min() < 1.0001
    assert (view.depth > occluded.depth[mask].median()).float().mean() >= 0.95


@pytest.mark.parametrize("empty_index", [0, 1])
def test_occlusion_accepts_frames_without_depth(empty_index):
    frames = [VIEW, SOURCE]
    frames[empty_index] = replace(frames[empty_index], depth=torch.zeros_like(VIEW.depth))
    mask = sample_occlusion_mask(VIEW.size, np.random.default_rng(0))
    assert torch.equal(paste_occluder(*frames, mask, 0.5).depth, torch.where(mask, frames[1].depth, frames[0].depth))


def test_a_third_of_a_hue_turn_permutes_the_channels_of_the_selected_views():
    rgb = torch.rand(2, 3, 4, 4)
    random_values = torch.full((2, METHOD_RANDOM_VALUE_COUNT + RANDOM_VALUE_COUNT), 1 / 3)
    random_values[1] = 0.6
    views = Views(rgb, torch.ones(2, 1, 4, 4), torch.eye(3).expand(2, 3, 3), torch.zeros(2, 4), random_values)
    actual = apply_corruptions(views, replace(NO_CORRUPTIONS, hue=0.5)).rgb
    torch.testing.assert_close(actual[1], rgb[1])
    # The rotation keeps the luma, so only the differences between channels are permuted.
    expected = rgb[0].roll(1, 0)
    is_unclamped = ((actual[0] > 0) & (actual[0] < 1)).all(0)
    assert is_unclamped.any()
    torch.testing.assert_close(actual[0].diff(dim=0)[:, is_unclamped], expected.diff(dim=0)[:, is_unclamped])
