import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog
from scipy.spatial import ConvexHull, HalfspaceIntersection
from scipy.spatial.transform import Rotation

from rgbd_ssl.geometry.boxes import CORNER_SIGNS, Boxes, project_bounds
from rgbd_ssl.geometry.iou import iou3d
from rgbd_ssl.geometry.rotations import compute_ray_rotations, decode_rotation_6d

seeds = st.integers(0, 2**32 - 1)
SIGNS = np.array(CORNER_SIGNS)
IOU_PAIRS_FILE = Path(__file__).parents[1] / "detection" / "omni3d_eval" / "iou3d_pairs.json"


def compute_reference_corners(centre, size, rotation):
    return centre + (SIGNS * size / 2) @ rotation.T


def compute_qhull_iou(first, second):
    """Qhull, in the frame where the first box is a cube, so that thin boxes are well conditioned."""
    to_unit = first[2].T / first[1][:, None]
    planes = []
    for centre, size, rotation in (first, second):
        normals = rotation.T @ np.linalg.inv(to_unit)
        offsets = normals @ to_unit @ (centre - first[0])
        planes += [np.c_[normals, -offsets - size / 2], np.c_[-normals, offsets - size / 2]]
    planes = np.concatenate(planes)
    planes /= np.linalg.norm(planes[:, :3], axis=1, keepdims=True)
    chebyshev_centre = linprog([0, 0, 0, -1], np.c_[planes[:, :3], np.ones(12)], -planes[:, 3], bounds=(None, None)).x
    if chebyshev_centre[3] < 1e-8:
        return 0.0
    points = HalfspaceIntersection(planes, chebyshev_centre[:3], qhull_options="QJ").intersections
    intersection = ConvexHull(points, qhull_options="QJ").volume * first[1].prod()
    return intersection / (first[1].prod() + second[1].prod() - intersection)


def sample_box_pair(generator, kind):
    """Two boxes as (centre, size, rotation). The words in `kind` select numerically hard configurations."""
    centre = generator.normal(0, 1, 3)
    size = generator.uniform(0.3, 2, 3)
    rotation = Rotation.random(rng=generator).as_matrix()
    size[generator.integers(3)] *= 10 ** generator.uniform(-4, -1) if "thin" in kind else 1
    if "distant" in kind:
        centre += 5000
    angle = 10 ** generator.uniform(-14, -1.3) if "parallel" in kind else 1
    axis = np.array([0, 1, 0]) if "upright" in kind else generator.normal(0, 1, 3)
    other_rotation = rotation @ Rotation.from_rotvec(angle * axis).as_matrix()
    # Along the unperturbed axes, the faces of the two boxes nearly coincide.
    is_perturbed = generator.random(3) < 0.5
    other_centre = centre + rotation @ (size * is_perturbed * generator.normal(0, 0.3, 3))
    other_size = size * (1 + is_perturbed * generator.random(3))
    return (centre, size, rotation), (other_centre, other_size, other_rotation)


@pytest.mark.parametrize("kind", ["any", "upright", "thin", "parallel", "thin parallel", "upright parallel", "distant"])
@given(seed=seeds)
def test_iou_matches_qhull(kind, seed):
    first, second = sample_box_pair(np.random.default_rng(seed), kind)
    corners = np.stack([compute_reference_corners(*first), compute_reference_corners(*second)])
    expected = compute_qhull_iou(first, second)
    assert iou3d(corners, corners).numpy() == pytest.approx(np.array([[1, expected], [expected, 1]]), abs=1e-6)


@given(seed=seeds, is_rotated=st.booleans())
def test_iou_is_exact_for_touching_and_nested_boxes(seed, is_rotated):
    generator = np.random.default_rng(seed)
    low = generator.integers(0, 3, (40, 3))
    size = generator.integers(1, 4, (40, 3))
    intersection = (np.minimum((low + size)[:, None], low + size) - np.maximum(low[:, None], low)).clip(0).prod(2)
    points = low[:, None] + (SIGNS + 1) / 2 * size[:, None]
    if is_rotated:
        points = points @ Rotation.random(rng=generator).as_matrix() + 7
    expected = intersection / (size.prod(1)[:, None] + size.prod(1) - intersection)
    assert np.abs(iou3d(points, points).numpy() - expected).max() < 1e-9


@pytest.mark.parametrize("kind", ["any", "thin parallel"])
@given(seed=seeds)
def test_iou_is_invariant_to_corner_order(kind, seed):
    generator = np.random.default_rng(seed)
    first, second = (compute_reference_corners(*box)[None] for box in sample_box_pair(generator, kind))
    swapped = np.arange(8)
    swapped[[0, 4]] = 4, 0
    for order in (generator.permutation(8), swapped):
        assert float(iou3d(first[:, order], second)) == pytest.approx(float(iou3d(first, second)), abs=1e-8)


def test_iou_matches_reference_on_hard_pairs():
    pairs = json.loads(IOU_PAIRS_FILE.read_text())["pairs"]
    actual = iou3d([pair["box1"] for pair in pairs], [pair["box2"] for pair in pairs]).diag()
    assert actual.tolist() == pytest.approx([pair["iou"] for pair in pairs], abs=1e-7)


def test_iou_is_zero_for_degenerate_boxes_and_rejects_non_boxes():
    cube = SIGNS[None].astype(float)
    degenerate = np.concatenate([cube * [1, 1, 0], cube * 0])
    assert (
        not iou3d(degenerate, cube).any()
        and not iou3d(cube, degenerate).any()
        and not iou3d(degenerate, degenerate).any()
    )
    assert iou3d(cube[:0], cube).shape == (0, 1) and iou3d(cube, cube[:0]).shape == (1, 0)
    for invalid in (np.random.default_rng(0).random((1, 8, 3)), cube * np.nan):
        with pytest.raises(ValueError, match="do not form a box"):
            iou3d(cube, invalid)
    with pytest.raises(ValueError, match=r"\(N, 8, 3\)"):
        iou3d(cube[0], cube)


@given(seed=seeds)
def test_rotations_match_scipy(seed):
    generator = np.random.default_rng(seed)
    ray = np.r_[generator.normal(0, 1, 2), 1]
    rotation = Rotation.random(rng=generator).as_matrix()
    assert compute_ray_rotations(torch.tensor(ray)).numpy() == pytest.approx(
        Rotation.align_vectors(ray, [0, 0, 1])[0].as_matrix()
    )
    skewed = torch.tensor(np.r_[3 * rotation[0], rotation[1] - 2 * rotation[0]])
    assert decode_rotation_6d(skewed).numpy() == pytest.approx(rotation)
    assert torch.equal(compute_ray_rotations(torch.tensor([0.0, 0, 1])), torch.eye(3))


@given(seed=seeds)
def test_horizontal_flip_mirrors_corners(seed):
    box, _ = sample_box_pair(np.random.default_rng(seed), "any")
    boxes = Boxes(*(torch.tensor(array[None]) for array in box), torch.zeros(1))
    flipped = boxes.flip_horizontally()
    assert torch.allclose(flipped.corners().roll(4, 1), boxes.corners() * torch.tensor([-1, 1, 1]))
    assert float(flipped.rotations.det()) == pytest.approx(1)


def test_projected_bounds_are_clipped_to_the_near_plane():
    boxes = torch.tensor(np.stack([SIGNS + [2.0, 0, z] for z in (3, 0, -3)]))
    in_front, clipped, behind = project_bounds(boxes, torch.eye(3).double())
    assert in_front.tolist() == [0.25, -0.5, 1.5, 0.5] and clipped.tolist() == pytest.approx([1, -100, 300, 100])
    assert not behind.isfinite().any()
