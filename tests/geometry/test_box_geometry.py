import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from rgbd_ssl.geometry.boxes import compute_corners
from rgbd_ssl.geometry.gravity import estimate_room_rotation, estimate_up_direction
from rgbd_ssl.geometry.iou import iou3d
from rgbd_ssl.geometry.rotations import decode_gibbs_vectors
from rgbd_ssl.geometry.symmetries import CUBE_ROTATIONS, Cuboids, approximate_iou, find_nearest_symmetries

seeds = st.integers(0, 2**31)
SYMMETRIES = torch.tensor(CUBE_ROTATIONS)


def convert_rotation(rotation):
    return torch.from_numpy(rotation.as_matrix()).float()


def sample_boxes(count, seed):
    return Cuboids(torch.rand(count, 3), 0.5 + torch.rand(count, 3), convert_rotation(Rotation.random(count, seed)))


def test_cube_rotations_are_the_octahedral_group():
    expected = {tuple(matrix.round().flatten() + 0) for matrix in Rotation.create_group("O").as_matrix()}
    assert len(CUBE_ROTATIONS) == 24 and {tuple(np.ravel(matrix) + 0) for matrix in CUBE_ROTATIONS} == expected


@given(seed=seeds)
def test_permuting_axes_keeps_the_box_and_can_be_undone(seed):
    torch.manual_seed(seed)
    boxes = sample_boxes(24, seed)
    permuted = boxes.permute_axes(SYMMETRIES)
    assert iou3d(compute_corners(*boxes), compute_corners(*permuted)).diag().min() > 0.9999
    restored = permuted.permute_axes(
        SYMMETRIES[find_nearest_symmetries(permuted.rotations, boxes.rotations, SYMMETRIES)]
    )
    torch.testing.assert_close(restored, boxes)


@given(seed=seeds)
def test_approximate_iou_is_exact_for_parallel_boxes(seed):
    torch.manual_seed(seed)
    first = sample_boxes(24, seed)
    second = sample_boxes(24, seed).permute_axes(SYMMETRIES)
    expected = iou3d(compute_corners(*first), compute_corners(*second)).diag()
    torch.testing.assert_close(approximate_iou(first, second), expected.float(), atol=1e-4, rtol=0)
    unrelated = approximate_iou(first, sample_boxes(24, seed + 1))
    assert ((unrelated >= 0) & (unrelated <= 1)).all()


@given(seed=seeds)
def test_gibbs_vectors_match_scipy(seed):
    rotations = Rotation.from_rotvec(np.random.default_rng(seed).uniform(-1, 1, (5, 3)))
    quaternions = torch.from_numpy(rotations.as_quat()).float()
    torch.testing.assert_close(
        decode_gibbs_vectors(quaternions[:, :3] / quaternions[:, 3:]), convert_rotation(rotations)
    )


@given(pitch=st.floats(-10, 60), roll=st.floats(-6, 6), yaw=st.floats(-40, 40), seed=seeds)
def test_room_rotation_is_recovered_among_clutter_and_holes(pitch, roll, yaw, seed):
    torch.manual_seed(seed)
    expected = convert_rotation(Rotation.from_euler("yxz", [yaw, pitch, roll], degrees=True))
    surfaces = torch.tensor([[0.0, -1, 0], [0, 0, -1], [1, 0, 0]]).repeat_interleave(torch.tensor([300, 300, 100]), 0)
    normals = torch.cat([surfaces @ expected.T + 0.03 * torch.randn(700, 3), torch.randn(150, 3), torch.zeros(100, 3)])
    (actual,) = estimate_room_rotation(torch.nn.functional.normalize(normals, dim=1)[None])
    assert math.degrees(Rotation.from_matrix(actual.T @ expected).magnitude()) < 2


def test_up_direction_without_normals_is_level():
    assert estimate_up_direction(torch.zeros(1, 5, 3))[0].tolist() == pytest.approx([0, -1, 0], abs=1e-6)
