"""A scene of rectangles in front of a wall, rendered in closed form by any camera. Rays come from OpenCV."""

import json

import cv2
import numpy as np
from helpers import save_array

SIZE = (120, 160)
COLOUR_MATRIX = np.array([[152.0, 0, 79.0], [0, 153.0, 58.0], [0, 0, 1]])
DEPTH_MATRIX = np.array([[96.0, 0, 81.0], [0, 96.0, 60.5], [0, 0, 1]])
DEPTH_TO_COLOUR = np.eye(4)
DEPTH_TO_COLOUR[:3, :3] = cv2.Rodrigues(np.array([0.01, -0.02, 0.03]))[0]
DEPTH_TO_COLOUR[:3, 3] = 0.06, -0.004, 0.003
WALL_M = 4.0


def render_view(matrix, to_colour=None, size=SIZE, distortion=(0, 0, 0, 0), seed=0):
    """(H, W, 3) colour and (H, W) depth in metres. `to_colour` is the camera's pose in the colour camera's frame."""
    pose = np.eye(4) if to_colour is None else to_colour
    pixels = np.indices(size, float)[::-1].reshape(2, -1).T[:, None].copy()
    slopes = cv2.undistortPoints(pixels, matrix, np.array(distortion, float))[:, 0]
    rays = np.c_[slopes, np.ones(len(slopes))] @ pose[:3, :3].T
    generator = np.random.default_rng(seed)
    depth = (WALL_M - pose[2, 3]) / rays[:, 2]
    colour = np.full((len(rays), 3), 128, np.uint8)
    for plane_m in np.linspace(3, 1.2, 9):
        centre = generator.uniform(-0.4, 0.4, 2) * plane_m
        half_size = generator.uniform(0.05, 0.13, 2) * plane_m
        z = (plane_m - pose[2, 3]) / rays[:, 2]
        is_hit = (np.abs(rays[:, :2] * z[:, None] + pose[:2, 3] - centre) < half_size).all(1)
        depth[is_hit] = z[is_hit]
        colour[is_hit] = generator.integers(0, 256, 3)
    return colour.reshape(*size, 3), depth.reshape(size).astype(np.float32)


def write_rig_frames(root, count=1, depth_matrix=DEPTH_MATRIX, pose=DEPTH_TO_COLOUR, depth_size=SIZE):
    for index in range(count):
        save_array(root / f"rgb/{index}.png", render_view(COLOUR_MATRIX, seed=index)[0])
        depth_m = render_view(depth_matrix, pose, depth_size, seed=index)[1]
        save_array(root / f"depth/{index}.png", (depth_m * 1000).round().astype(np.uint16))
    return root


def write_rig_calibration(path, **extrinsics):
    document = {"color": {"K": COLOUR_MATRIX.tolist()}, "depth": {"K": DEPTH_MATRIX.tolist()}}
    document |= {key: value.tolist() for key, value in (extrinsics or {"depth_to_color": DEPTH_TO_COLOUR}).items()}
    path.write_text(json.dumps(document))
    return path


def compute_agreement(depth_m, seed=0):
    """The fraction of pixels that are within 1 cm of the colour camera's true depth."""
    return (np.abs(np.asarray(depth_m).reshape(SIZE) - render_view(COLOUR_MATRIX, seed=seed)[1]) < 0.01).mean()
