"""Hypersim's per-scene cameras, from `metadata_camera_parameters.csv`."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.decoders.omni3d import translate_field_errors
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.files import read_text

CAMERAS_FILE = "metadata_camera_parameters.csv"
REPOSITORY_DIRECTORY = "contrib/mikeroberts3000"
REMEDY = f"Download {CAMERAS_FILE} from {REPOSITORY_DIRECTORY} in github.com/apple/ml-hypersim"


def read_scene_cameras(root: Path, scene_names: Iterable[str]) -> dict[str, np.ndarray]:
    """Each scene's `M_cam_from_uv`. The file is in `root`, up to three levels above it, or in Hypersim's checkout."""
    parents = (root, *root.absolute().parents[:3])
    candidates = (
        parent / subdirectory / CAMERAS_FILE for parent in parents for subdirectory in ("", REPOSITORY_DIRECTORY)
    )
    path = next(filter(Path.is_file, candidates), None)
    if path is None:
        raise InputError(f"Hypersim's depth needs each scene's camera, and not all are 60°. {REMEDY} into {root}.")
    cameras = {}
    with translate_field_errors(path, f"Hypersim's {CAMERAS_FILE}"):
        try:
            rows = {row["scene_name"]: row for row in csv.DictReader(io.StringIO(read_text(path)))}
        except csv.Error as error:
            raise ValueError(error) from error
        for name in scene_names:
            require(name in rows, f"{path} has no scene_name {name!r}. Keep the scene directories' original names.")
            matrix = np.array([[float(rows[name][f"M_cam_from_uv_{i}{j}"]) for j in range(3)] for i in range(3)])
            is_forward = matrix[2, 2] < -np.abs(matrix[2, :2]).sum()
            if not (np.isfinite(matrix).all() and is_forward and matrix[0, 0] > 0 and matrix[1, 1] > 0):
                raise ValueError(f"M_cam_from_uv of {name} is {matrix.tolist()}")
            cameras[name] = matrix
    return cameras


def compute_rays(camera_from_uv: np.ndarray, height: int, width: int) -> np.ndarray:
    """(3, H, W) rays through the pixel centres, with x right, y down and z forward."""
    # In Hypersim, u and v span -1 to 1, v and y point up, and the camera looks along -z.
    u = (2 * np.arange(width) + 1) / width - 1
    v = 1 - (2 * np.arange(height)[:, None] + 1) / height
    u_axis, v_axis, centre = (camera_from_uv.T * [1, -1, -1])[..., None, None]
    return (u_axis * u).astype(np.float32) + (v_axis * v + centre).astype(np.float32)


def convert_ray_lengths(lengths: np.ndarray, camera_from_uv: np.ndarray) -> np.ndarray:
    """Convert (H, W) distances from the camera centre to depth along the optical axis."""
    rays = compute_rays(camera_from_uv, *lengths.shape)
    return lengths * rays[2] / np.linalg.norm(rays, axis=0)


def fit_intrinsics(camera_from_uv: np.ndarray, height: int, width: int) -> Tensor:
    """(3, 3) intrinsics: exact for any field of view and lens shift, a least-squares fit for a tilted sensor."""
    grid_size = 16
    rays = compute_rays(camera_from_uv, grid_size, grid_size)
    rows, columns = (np.mgrid[:grid_size, :grid_size] + 0.5) / grid_size
    fx, cx = np.polyfit((rays[0] / rays[2]).ravel(), columns.ravel() * width - 0.5, 1)
    fy, cy = np.polyfit((rays[1] / rays[2]).ravel(), rows.ravel() * height - 0.5, 1)
    return torch.tensor([[fx, 0, cx], [0, fy, cy], [0, 0, 1]], dtype=torch.float32)
