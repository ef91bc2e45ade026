"""Rendering a room to colour, depth and labels."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.geometry.cameras import compute_pixel_rays
from rgbd_ssl.scenes.rays import cast_rays, compute_outward_normals, rotate_vectors
from rgbd_ssl.scenes.rooms import CEILING, FLOOR, WALL, Room

AMBIENT_LIGHT = 0.35
PIXEL_CHUNK_SIZE = 40_000
"""Pixels per chunk, so that the intermediate arrays fit in the CPU's cache."""


class Rendering(NamedTuple):
    rgb: Tensor  # (3, H, W), uint8
    depth: Tensor  # (1, H, W), metres
    labels: Tensor  # (H, W), indices into CLASS_NAMES
    instances: Tensor  # (H, W), indices into the room's instances


class Surfaces(NamedTuple):
    albedo: np.ndarray  # (3, P)
    normals: np.ndarray  # (3, P), on the visible side
    labels: np.ndarray  # (P,)


def render_room(room: Room, intrinsics: Tensor, height: int, width: int) -> Rendering:
    """Ray-cast `room` with (3, 3) `intrinsics` and Lambertian shading."""
    rays = compute_pixel_rays(intrinsics, height, width).numpy()
    chunk_count = math.ceil(height * width / PIXEL_CHUNK_SIZE)
    chunks = [_render_chunk(room, chunk) for chunk in np.array_split(rays, chunk_count, axis=1)]
    outputs = (np.concatenate(arrays, -1) for arrays in zip(*chunks, strict=True))
    return Rendering(*(torch.from_numpy(output).unflatten(-1, (height, width)) for output in outputs))


def _render_chunk(room: Room, rays: np.ndarray) -> tuple[np.ndarray, ...]:
    depth, instance_ids = cast_rays(room, rays)
    points = depth * rays
    surfaces = sample_surfaces(room, instance_ids, points)
    to_light = room.light[:, None] - points
    cosines = (surfaces.normals * to_light).sum(0) / np.sqrt(np.square(to_light).sum(0))
    return shade_surfaces(surfaces.albedo, cosines), depth[None], surfaces.labels, instance_ids


def shade_surfaces(albedo: np.ndarray, cosines: np.ndarray) -> np.ndarray:
    """(3, P) uint8, from `albedo` (3, P) and the `cosines` between the normals and the light direction."""
    radiance = albedo * (255 * AMBIENT_LIGHT + 255 * (1 - AMBIENT_LIGHT) * cosines.clip(min=0))
    return radiance.round().clip(max=255).astype(np.uint8)


def sample_surfaces(room: Room, instance_ids: np.ndarray, points: np.ndarray) -> Surfaces:
    """Surface properties at (3, P) `points` in the camera frame, which lie on the instances `instance_ids` (P,)."""
    albedo = np.empty_like(points)
    normals = np.empty_like(points)
    labels = np.empty_like(instance_ids)
    for instance_id, rotation in enumerate(room.rotations):
        indices = np.flatnonzero(instance_ids == instance_id)
        if not len(indices):
            continue
        local_points = rotate_vectors(rotation.T, points.take(indices, axis=1) - room.centres[instance_id, :, None])
        local_normals = compute_outward_normals(local_points, room.sizes[instance_id], room.shapes[instance_id])
        if instance_id:
            texture_ids = np.array([CEILING + instance_id])
            labels[indices] = room.classes[instance_id]
        else:
            texture_ids = np.select([local_normals[1] > 0.5, local_normals[1] < -0.5], [FLOOR, CEILING], WALL)
            labels[indices] = texture_ids
            local_normals = -local_normals  # The camera is inside the room.
        phases = local_points * room.frequencies.T.take(texture_ids, axis=1)
        pattern = 0.5 + 0.5 * np.tanh(3 * np.cos(phases).prod(0))
        first_colour, second_colour = room.colours.transpose(1, 2, 0).take(texture_ids, axis=2)
        colours = first_colour + pattern * (second_colour - first_colour)
        camera_normals = rotate_vectors(rotation, local_normals)
        for axis in range(3):  # Faster than albedo[:, indices].
            albedo[axis, indices] = colours[axis]
            normals[axis, indices] = camera_normals[axis]
    return Surfaces(albedo, normals, labels)
