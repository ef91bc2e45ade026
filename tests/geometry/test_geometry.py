import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from rgbd_ssl.geometry.boxes import Boxes
from rgbd_ssl.geometry.cameras import (
    compute_field_of_view_deg,
    create_centred_intrinsics,
    crop_intrinsics,
)
from rgbd_ssl.geometry.resize import resize_nearest

lengths = st.integers(1, 40)


@given(lengths, lengths, lengths, lengths)
def test_nearest_resize_samples_pixel_centres(height, width, new_height, new_width):
    index = torch.arange(height * width).view(height, width)
    resized = resize_nearest(index, (new_height, new_width))
    assert resized.shape == (new_height, new_width)
    for actual, length in ((resized[:, 0] // width, height), (resized[0] % width, width)):
        expected_centres = (torch.arange(len(actual)) + 0.5) * length / len(actual)
        assert (expected_centres - (actual + 0.5)).abs().max() <= 0.5 + 1e-5


@given(st.integers(0, 20), st.integers(0, 20), lengths, lengths, st.booleans())
def test_crop_intrinsics_preserves_corner_rays(top, left, height, width, flip):
    intrinsics = torch.tensor([[80.0, 0, 31], [0, 75, 22], [0, 0, 1]])
    cropped = crop_intrinsics(intrinsics, (top, left, height, width), (16, 24), flip)
    expected = intrinsics.inverse() @ torch.tensor([left + (width if flip else 0) - 0.5, top - 0.5, 1])
    actual = cropped.inverse() @ torch.tensor([-0.5, -0.5, 1])
    torch.testing.assert_close(actual * torch.tensor([-1 if flip else 1, 1, 1]), expected)


@given(st.floats(10, 150), lengths, lengths)
def test_field_of_view_round_trip(angle, height, width):
    assert abs(compute_field_of_view_deg(create_centred_intrinsics(height, width, angle), height, width) - angle) < 1e-3


def test_box_corners_follow_omni3d():
    rotation = Rotation.from_euler("xyz", [0.3, -1.0, 0.5])
    boxes = Boxes(
        torch.tensor([[1.0, 2, 3]]),
        torch.tensor([[2.0, 4, 6]]),
        torch.tensor(rotation.as_matrix()[None]).float(),
        torch.zeros(1),
    )
    expected = rotation.apply([[-1, -2, -3], [1, -2, -3], [1, 2, -3], [-1, 2, 3]]) + [1, 2, 3]
    np.testing.assert_allclose(boxes.corners()[0, [0, 1, 2, 7]], expected, atol=1e-5)
