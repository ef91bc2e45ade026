import pickle

import cv2
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rigs import COLOUR_MATRIX, DEPTH_MATRIX, DEPTH_TO_COLOUR, SIZE, render_view

from rgbd_ssl.geometry.registration import Calibration, Camera, Registration

RGB = torch.zeros(3, *SIZE, dtype=torch.uint8)
RIG = Calibration(Camera(COLOUR_MATRIX), Camera(DEPTH_MATRIX), DEPTH_TO_COLOUR)


def register_depth(calibration, depth_m):
    return Registration(calibration).register_frame(RGB, torch.from_numpy(depth_m)[None])[1][0].numpy()


def create_translation(x=0.0, y=0.0, z=0.0):
    transform = np.eye(4)
    transform[:3, 3] = x, y, z
    return transform


@pytest.mark.parametrize(
    ("colour_distortion", "depth_distortion"),
    [((0, 0, 0, 0), (0, 0, 0, 0)), ((0.15, -0.1, 0.003, -0.002), (-0.1, 0.01, 0, 0.002, 0, 0.05, 0, 0))],
)
def test_registered_depth_equals_a_rendering_from_the_colour_camera(colour_distortion, depth_distortion):
    raw = render_view(DEPTH_MATRIX, DEPTH_TO_COLOUR, distortion=depth_distortion)[1]
    expected = render_view(COLOUR_MATRIX, distortion=colour_distortion)[1]
    cameras = Camera(COLOUR_MATRIX, SIZE, colour_distortion), Camera(DEPTH_MATRIX, SIZE, depth_distortion)
    actual = register_depth(Calibration(*cameras, DEPTH_TO_COLOUR), raw)
    assert np.mean(abs(actual - expected) < 0.002) > 0.92
    # Nothing is interpolated, and only slivers thinner than a colour pixel have no counterpart within two pixels.
    assert abs(actual[actual > 0, None] - np.unique(expected)).min(1).max() < 0.002
    windows = np.lib.stride_tricks.sliding_window_view(expected, (5, 5))
    inner = actual[2:-2, 2:-2]
    assert np.mean(abs(windows - inner[..., None, None]).min((2, 3))[inner > 0] < 0.002) > 0.999


@pytest.mark.skipif(not hasattr(cv2, "registerDepth"), reason="needs OpenCV 5")
def test_registered_depth_equals_opencvs():
    raw = render_view(DEPTH_MATRIX, DEPTH_TO_COLOUR)[1]
    expected = cv2.registerDepth(DEPTH_MATRIX, COLOUR_MATRIX, np.zeros(5), DEPTH_TO_COLOUR, raw, SIZE[::-1])
    is_measured = expected > 0
    assert is_measured.mean() > 0.3
    assert np.mean(abs(register_depth(RIG, raw) - expected)[is_measured] < 0.002) > 0.97


@pytest.mark.parametrize("direction", [1, -1])
def test_the_nearest_surface_wins_and_disoccluded_pixels_stay_holes(direction):
    camera = Camera([[100, 0, 80], [0, 100, 60], [0, 0, 1]])
    raw = np.full(SIZE, 5, np.float32)
    raw[:, 70:90] = 1
    raw[10, 30] = 0
    actual = register_depth(Calibration(camera, camera, create_translation(0.1 * direction)), raw)
    expected = np.roll(np.where(raw == 5, raw, 0), 2 * direction, axis=1)
    expected[:, 70 + 10 * direction : 90 + 10 * direction] = 1
    expected[:, slice(0, 2) if direction > 0 else slice(-2, None)] = 0
    np.testing.assert_array_equal(actual, expected)


def test_a_slanted_surface_has_no_cracks():
    raw = np.tile(1 / np.linspace(0.3, 2.5, SIZE[1], dtype=np.float32), (SIZE[0], 1))
    camera = Camera(COLOUR_MATRIX)
    assert register_depth(Calibration(camera, camera, create_translation(0.1)), raw)[:, 6:].all()


@given(st.lists(st.floats(-0.1, 0.1), min_size=6, max_size=6), st.integers(0, 100))
def test_every_registered_value_is_a_measured_point_near_its_projection(motion, seed):
    transform = create_translation(*motion[:3])
    transform[:3, :3] = cv2.Rodrigues(np.array(motion[3:]))[0]
    generator = np.random.default_rng(seed)
    raw = np.zeros(SIZE, np.float32)
    rows, columns = generator.integers(45, 75, (2, 12))
    raw[rows, columns] = generator.uniform(1, 5, 12)
    points = np.c_[columns, rows, np.ones(12)] @ np.linalg.inv(DEPTH_MATRIX).T * raw[rows, columns, None]
    points = points @ transform[:3, :3].T + transform[:3, 3]
    pixels = (points @ COLOUR_MATRIX.T)[:, :2] / points[:, 2:]
    actual = register_depth(Calibration(RIG.colour, RIG.depth, transform), raw)
    assert actual.any()
    for row, column in np.argwhere(actual):
        is_near = abs(pixels - (column, row)).max(1) < 2
        assert np.isclose(points[is_near, 2], actual[row, column], rtol=1e-5).any()


@given(st.lists(st.floats(-0.05, 0.05), min_size=12, max_size=12), st.sampled_from(["plumb_bob", "equidistant"]))
def test_distortion_equals_opencvs_and_is_inverted(coefficients, model):
    points = np.random.default_rng(0).uniform(-0.5, 0.5, (20, 1, 3)) * (1, 1, 0) + (0, 0, 1)
    coefficients = np.array(coefficients[: 4 if model == "equidistant" else 12])
    project = cv2.fisheye.projectPoints if model == "equidistant" else cv2.projectPoints
    expected = project(points, np.zeros(3), np.zeros(3), COLOUR_MATRIX, coefficients)[0].reshape(-1, 2).T
    camera = Camera(COLOUR_MATRIX, None, tuple(coefficients), model)
    np.testing.assert_allclose(camera.project_slopes(points[:, 0, :2].T), expected, atol=1e-6)
    np.testing.assert_allclose(camera.unproject_pixels(expected), points[:, 0, :2].T, atol=1e-6)


def test_rays_beyond_the_fold_of_a_polynomial_are_not_projected():
    assert np.isnan(Camera(COLOUR_MATRIX, None, (-0.3,)).project_slopes(np.array([[1.7], [0]]))).all()


@pytest.mark.parametrize(
    "calibration",
    [
        Calibration(None),
        Calibration(Camera(COLOUR_MATRIX, SIZE, (0.1,))),
        Calibration(RIG.colour, RIG.colour, np.eye(4)),
        Calibration(Camera(COLOUR_MATRIX, SIZE), Camera(DEPTH_MATRIX, (144, 160)), DEPTH_TO_COLOUR),
    ],
)
def test_registered_depth_is_returned_unchanged(calibration):
    depth = torch.rand(1, *SIZE)
    rgb, actual, _, _ = pickle.loads(pickle.dumps(Registration(calibration))).register_frame(RGB, depth)
    assert rgb is RGB and actual is depth


def test_invalid_calibration_is_rejected():
    with pytest.raises(ValueError, match="rotation and a translation"):
        Calibration(RIG.colour, RIG.depth, np.diag([1.0, 1, -1, 1]))
    with pytest.raises(ValueError, match="no common view"):
        register_depth(Calibration(RIG.colour, RIG.depth, np.diag([-1.0, 1, -1, 1])), np.ones(SIZE, np.float32))
    with pytest.raises(ValueError, match="distortion model .* 'omni'"):
        Camera(COLOUR_MATRIX, None, (0.1,), "omni")
