import math

import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from rgbd_ssl.geometry.cameras import backproject_depth
from rgbd_ssl.geometry.normals import compute_normals

WINDOW_SIZE = 5
slopes = st.floats(-0.8, 0.8)
offsets = st.floats(-0.2, 0.2)


@given(slopes, slopes, st.floats(0.3, 30), st.floats(0, 0.4))
def test_plane_normals_are_exact_up_to_holes(x, y, distance, hole_fraction):
    intrinsics = torch.tensor([[[90.0, 0, 14], [0, 70, 9], [0, 0, 1]]], dtype=torch.float64)
    normal = F.normalize(torch.tensor([x, y, -1], dtype=torch.float64), dim=0)[:, None, None]
    rays = backproject_depth(torch.ones(1, 1, 24, 32, dtype=torch.float64), intrinsics)
    depth = -distance / (rays * normal).sum(1, keepdim=True)
    torch.testing.assert_close(compute_normals(depth, intrinsics)[0], normal.expand(3, 24, 32))

    depth *= torch.rand(depth.shape, generator=torch.Generator().manual_seed(0)) >= hole_fraction
    actual = compute_normals(depth, intrinsics)[0]
    valid = depth[0, 0] > 0
    has_normal = actual.any(0)
    # A normal needs two adjacent valid pixels along each axis within the window.
    horizontal_pairs = F.pad((valid[:, 1:] & valid[:, :-1]).float(), (2, 2, 2, 2))[None]
    vertical_pairs = F.pad((valid[1:] & valid[:-1]).float(), (2, 2, 2, 2))[None]
    has_pairs = F.max_pool2d(horizontal_pairs, (5, 4), 1) * F.max_pool2d(vertical_pairs, (4, 5), 1) > 0
    assert torch.equal(has_normal, valid & has_pairs[0])
    assert has_normal[valid].float().mean() > 0.95
    torch.testing.assert_close(actual[:, has_normal], normal[:, 0].expand(3, int(has_normal.sum())))


@given(offsets, offsets, st.floats(0.3, 30), st.floats(0.15, 0.3))
def test_sphere_normals_match_closed_form(x, y, distance, relative_radius):
    intrinsics = torch.tensor([[[180.0, 0, 100], [0, 150, 90], [0, 0, 1]]], dtype=torch.float64)
    centre = distance * torch.tensor([x, y, 1], dtype=torch.float64)[:, None, None]
    radius = distance * relative_radius
    rays = backproject_depth(torch.ones(1, 1, 192, 224, dtype=torch.float64), intrinsics)[0]
    a = rays.square().sum(0)
    b = (rays * centre).sum(0)
    c = centre.square().sum() - radius**2
    depth = ((b - (b * b - a * c).sqrt()) / a).nan_to_num(0)
    expected = (rays * depth - centre) / radius
    actual = compute_normals(depth[None, None], intrinsics)[0]

    is_hole = depth == 0
    is_interior = F.max_pool2d(is_hole[None].float(), WINDOW_SIZE, 1, WINDOW_SIZE // 2)[0] == 0
    errors = (actual - expected).norm(dim=0)  # The chord length, which is the angle in radians for small errors.
    assert not actual[:, is_hole].any()
    # The filter's smoothing leaves an error that is largest near the silhouette: 3° at a radius of 22 pixels.
    assert errors[is_interior].max() < math.radians(3.5)
    assert errors[is_interior].median() < math.radians(0.25)
