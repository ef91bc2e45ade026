import numpy as np
import pytest
import torch
import torchvision.transforms.v2.functional as reference
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision.transforms import RandomResizedCrop

from rgbd_ssl.augment import ColourSettings, DepthSettings, MultiViewTransform, ViewSettings, colour, depth
from rgbd_ssl.augment.crops import sample_crop
from rgbd_ssl.data import Frame
from rgbd_ssl.geometry.cameras import backproject_depth, create_centred_intrinsics
from rgbd_ssl.scenes import SceneFrames

NO_DEPTH_AUGMENTATION = DepthSettings(holes=0, noise=0, scale=0)


@given(st.integers(0, 1000))
def test_crop_keeps_colour_depth_intrinsics_and_window_aligned(seed):
    rows, columns = torch.meshgrid(torch.arange(120), torch.arange(160), indexing="ij")
    intrinsics = create_centred_intrinsics(120, 160)
    frame = Frame("", torch.stack([rows, columns, rows]).byte(), (1000.0 * rows + columns)[None], intrinsics=intrinsics)
    views = MultiViewTransform(ViewSettings(size=24), 2).crop_views([frame], [np.random.default_rng(seed)])["views"]
    row = views.depth[:, 0] // 1000
    column = views.depth[:, 0] % 1000
    assert (views.rgb[:, 0] - row).abs().max() <= 1.5 and (views.rgb[:, 1] - column).abs().max() <= 1.5
    rays = backproject_depth(torch.ones_like(views.depth), views.intrinsics)
    top, bottom, left, right = views.window[..., None, None].unbind(1)
    assert (rays[:, 1] * intrinsics[1, 1] + intrinsics[1, 2] - row).abs().max() <= 0.51
    assert (rays[:, 0] * (right - left).sign() * intrinsics[0, 0] + intrinsics[0, 2] - column).abs().max() <= 0.51
    pixel_centres = (torch.arange(24) + 0.5) / 24
    assert (160 * (left + (right - left) * pixel_centres) - 0.5 - column).abs().max() <= 0.51
    assert (120 * (top + (bottom - top) * pixel_centres[:, None]) - 0.5 - row).abs().max() <= 0.51


def test_crop_distribution_matches_torchvision():
    generator = np.random.default_rng(0)
    image = torch.empty(3, 480, 640)
    actual = np.array([sample_crop(generator, (480, 640), (0.08, 1), 4 / 3, 0.5)[:4] for _ in range(1500)])
    expected = np.array([RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(1500)])
    assert ks_2samp(actual, expected).pvalue.min() > 0.01


@given(st.floats(0.6, 1.4), st.floats(0.6, 1.4), st.floats(0, 1.2))
def test_jitter_matches_torchvision_without_clipping(brightness, contrast, saturation):
    rgb = 0.3 + 0.25 * torch.rand(1, 3, 9, 7, generator=torch.Generator().manual_seed(0))
    expected = reference.adjust_saturation(reference.adjust_contrast(rgb * brightness, contrast), saturation)
    actual = colour.jitter_colour(rgb, *torch.tensor([[brightness], [contrast], [saturation], [0]]))
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=0)


@pytest.mark.parametrize("turns", [-0.1, 0.05])
def test_hue_rotation_matches_torchvision(turns):
    rgb = 0.3 + 0.4 * torch.rand(1, 3, 20, 20)
    identity_factor = torch.ones(1)
    actual = colour.jitter_colour(rgb, identity_factor, identity_factor, identity_factor, turns * identity_factor)
    expected = reference.adjust_hue(rgb, turns)
    chroma = [image - image.mean(1, keepdim=True) for image in (actual, expected)]
    assert torch.cosine_similarity(*chroma).min() > 0.995


def test_blur_and_solarise_match_torchvision():
    rgb = torch.randint(256, (3, 3, 20, 24), dtype=torch.uint8)
    sigmas = (0.1, 1.0, 2.0)
    blurred = colour.blur_images(rgb / 255, torch.tensor(sigmas))
    for actual, image, sigma in zip(blurred, rgb, sigmas, strict=True):
        torch.testing.assert_close(actual, reference.gaussian_blur(image / 255, 13, sigma))
    settings = ColourSettings(jitter=0, grey=0, blur=(0, 0, 0), solarise=(0.5, 0, 0))
    random_values = torch.tensor([0.1, 0.9, 0.1])[:, None].expand(3, colour.RANDOM_VALUE_COUNT)
    expected = torch.where(random_values[:, 0, None, None, None] < 0.5, reference.solarize(rgb, 128), rgb) / 255
    torch.testing.assert_close(colour.augment_colour(rgb, random_values, settings, 0), expected)


def test_colour_augmentation_leaves_depth_unchanged():
    transform = MultiViewTransform(ViewSettings(size=32, depth=NO_DEPTH_AUGMENTATION), 2)
    cropped = transform.crop_views(list(SceneFrames(4, (48, 64))), [np.random.default_rng(seed) for seed in range(4)])
    augmented = transform.augment_batch(cropped)["views"]
    assert torch.equal(augmented.depth, cropped["views"].depth)
    assert not torch.allclose(augmented.rgb, cropped["views"].rgb / 255, atol=0.05)


def test_depth_augmentation_preserves_holes_and_is_bounded():
    original = torch.full((200, 1, 64, 64), 2.0)
    original[..., :8] = 0
    augmented = depth.augment_depth(original, torch.rand(200, depth.RANDOM_VALUE_COUNT), DepthSettings())
    assert (augmented[..., :8] == 0).all()
    assert augmented[augmented > 0].min() > 2 / 1.12 and augmented.max() < 2 * 1.12
    with_holes = depth.add_depth_holes(torch.ones(200, 1, 168, 224), 0.25, torch.rand(200, 2))
    assert 1 - with_holes.mean() == pytest.approx(0.25, abs=0.01)
