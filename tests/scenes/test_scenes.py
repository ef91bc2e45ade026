import math

import numpy as np
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from rgbd_ssl.geometry.cameras import backproject_depth, compute_pixel_rays, create_centred_intrinsics
from rgbd_ssl.geometry.normals import compute_normals
from rgbd_ssl.scenes import CLASS_NAMES, SceneFrames, render_room, sample_room, shading
from rgbd_ssl.scenes.rays import cast_among_solids, cast_rays, compute_solid_depths
from rgbd_ssl.scenes.rooms import CYLINDER, ELLIPSOID

NORMALS_WINDOW_SIZE = 5
CURVED_FACE = 6


def transform_to_unit_frame(room, points, instance_ids):
    """(P, 3) camera-frame `points` in the frame where each one's instance spans [-1, 1]³."""
    centres, sizes, rotations = map(torch.from_numpy, room[:3])
    local_points = torch.einsum("pi,pij->pj", points - centres[instance_ids], rotations[instance_ids])
    return 2 * local_points / sizes[instance_ids]


def get_face_ids(room, points, instance_ids):
    """(P,): 0 to 5 on the planar faces of each point's instance, and CURVED_FACE elsewhere."""
    unit_points = transform_to_unit_frame(room, points, instance_ids)
    shapes = torch.from_numpy(room.shapes)[instance_ids]
    x, y, z = unit_points.abs().T
    axes = torch.where(shapes == CYLINDER, 1, unit_points.abs().argmax(1))
    planar_ids = 2 * axes + (unit_points.gather(1, axes[:, None])[:, 0] > 0)
    is_curved = (shapes == ELLIPSOID) | ((shapes == CYLINDER) & (x.hypot(z) > y))
    return torch.where(is_curved, CURVED_FACE, planar_ids)


@given(st.integers(0, 10_000))
def test_rendered_points_lie_on_their_instances(index):
    room = sample_room(0, index, tilted=0.5)
    intrinsics = create_centred_intrinsics(36, 48)
    rendering = render_room(room, intrinsics, 36, 48)
    points = backproject_depth(rendering.depth[None], intrinsics[None])[0].flatten(1).T
    instance_ids = rendering.instances.flatten().long()
    unit_points = transform_to_unit_frame(room, points, instance_ids)
    x, y, z = unit_points.abs().T
    norms_by_shape = torch.stack([x.max(y).max(z), (x * x + y * y + z * z).sqrt(), x.hypot(z).max(y)])
    shapes = torch.from_numpy(room.shapes)[instance_ids]
    assert (norms_by_shape[shapes, torch.arange(len(points))] - 1).abs().max() < 2e-3
    is_floor = rendering.labels.flatten() == CLASS_NAMES.index("floor")
    assert (unit_points[is_floor, 1] > 0).all()


def test_rendering_is_independent_of_chunk_size_and_boxes_match_labels(monkeypatch):
    expected = SceneFrames(3, (48, 64), seed=3)[2]
    monkeypatch.setattr(shading, "PIXEL_CHUNK_SIZE", 500)
    actual = SceneFrames(3, (48, 64), seed=3)[2]
    torch.testing.assert_close(actual.depth, expected.depth)
    torch.testing.assert_close(actual.rgb, expected.rgb, atol=1, rtol=0)
    assert set(expected.boxes.classes.tolist()) == set(expected.labels.unique().tolist()) - {0, 1, 2}


@given(st.integers(0, 999))
def test_shading_normals_match_depth_normals_away_from_edges(index):
    size = (192, 256)
    room = sample_room(1, index, tilted=0.5)
    intrinsics = create_centred_intrinsics(*size)
    rendering = render_room(room, intrinsics, *size)
    points = backproject_depth(rendering.depth[None], intrinsics[None])[0].flatten(1)
    instance_ids = rendering.instances.flatten()
    expected = torch.from_numpy(shading.sample_surfaces(room, instance_ids.numpy(), points.numpy()).normals)
    actual = compute_normals(rendering.depth[None], intrinsics[None])[0].flatten(1)
    errors = (actual - expected).norm(dim=0)  # The chord length, which is the angle in radians for small errors.

    # An edge separates two faces or two instances. Only the pixels whose filter window contains one are excluded.
    face_ids = get_face_ids(room, points.T, instance_ids.long())
    surface_ids = (instance_ids * (CURVED_FACE + 1) + face_ids).float().view(1, *size)
    window = (NORMALS_WINDOW_SIZE, 1, NORMALS_WINDOW_SIZE // 2)
    is_interior = (F.max_pool2d(surface_ids, *window) == -F.max_pool2d(-surface_ids, *window)).flatten()
    assert is_interior.float().mean() > 0.8
    assert errors[is_interior & (face_ids != CURVED_FACE)].max() < math.radians(0.01)
    # On a curved face the normal turns by 1 / radius per pixel, which bounds the filter's smoothing error.
    radii_in_pixels = torch.from_numpy(room.sizes).amin(1)[instance_ids.long()] / 2 * intrinsics[0, 0] / points[2]
    is_inside_border = F.pad(torch.ones(size[0] - 4, size[1] - 4, dtype=torch.bool), (2, 2, 2, 2)).flatten()
    assert (errors * radii_in_pixels)[is_interior & is_inside_border].max() < NORMALS_WINDOW_SIZE // 2


@given(st.integers(0, 999))
def test_culled_ray_casting_matches_brute_force(seed):
    room = sample_room(seed, 0, tilted=0.5)
    rays = compute_pixel_rays(create_centred_intrinsics(24, 32), 24, 32).numpy()
    np.testing.assert_allclose(cast_rays(room, rays)[0], compute_solid_depths(room, rays).min(0), rtol=1e-5)
    # Parallel rays, each compared with the same ray from a camera translated to its origin.
    origins = room.centres[1:].T + np.float32([[0.15], [-2], [0.1]])
    direction = np.float32([[0], [1], [0.1]])
    translated_rooms = (room._replace(centres=room.centres - origin) for origin in origins.T)
    expected = [compute_solid_depths(translated, direction)[1:].min(0) for translated in translated_rooms]
    actual, _ = cast_among_solids(room, origins, direction)
    np.testing.assert_allclose(actual, np.concatenate(expected), atol=1e-3, rtol=1e-3)
