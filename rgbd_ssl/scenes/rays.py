"""Ray intersections with boxes, ellipsoids and cylinders.

Points and directions are columns in the camera frame: (3, P), or (3, 1) if all rays have the same one.
"""

import numpy as np

from rgbd_ssl.scenes.rooms import BOX, CYLINDER, ELLIPSOID, Room

CAMERA_ORIGIN = np.zeros((3, 1), np.float32)
QUADRIC_AXES = {BOX: [], ELLIPSOID: [0, 1, 2], CYLINDER: [0, 2]}


def cast_rays(room: Room, rays: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The depth (P,) in metres and the instance id (P,) of each camera ray's first hit. The rays have z = 1."""
    solid_depth, instance_ids = cast_among_solids(room, CAMERA_ORIGIN, rays)
    wall_depth = _intersect_walls(room, rays)
    return np.minimum(solid_depth, wall_depth), instance_ids * (solid_depth < wall_depth)


def compute_solid_depths(room: Room, rays: np.ndarray) -> np.ndarray:
    """(N, P): the depth of each instance on each camera ray, ignoring occlusion; infinity for a miss."""
    solid_depths = [_intersect_solid(room, index, CAMERA_ORIGIN, rays) for index in range(1, len(room.centres))]
    return np.stack([_intersect_walls(room, rays), *solid_depths])


def cast_among_solids(room: Room, origins: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ray parameter (P,), infinite for a miss, and the instance id (P,) of the nearest solid. Excludes walls.

    Either all rays start at the camera, or all are parallel. Rays are culled by each solid's bounding sphere.
    """
    ray_count = max(origins.shape[1], directions.shape[1])
    nearest = np.full(ray_count, np.inf, np.float32)
    instance_ids = np.zeros(ray_count, np.uint8)
    # Projected along the rays, a ray is a point (x, y) and a bounding sphere is contained in a disc.
    centres = room.centres[1:].T
    radii = np.linalg.norm(room.sizes[1:], axis=1) / 2
    if origins.shape[1] == 1:
        x, y = directions[:2] / directions[2]
        disc_centres = centres[:2] / centres[2]
        radii = radii * np.linalg.norm(centres, axis=0) / (centres[2] * (centres[2] - radii).clip(min=1e-6))
    else:
        plane_basis = np.linalg.svd(directions.T).Vh[1:]
        x, y = rotate_vectors(plane_basis, origins)
        disc_centres = plane_basis @ centres
    for instance_id, ((disc_x, disc_y), radius) in enumerate(zip(disc_centres.T, radii, strict=True), 1):
        may_hit = (x > disc_x - radius) & (x < disc_x + radius) & (y > disc_y - radius) & (y < disc_y + radius)
        indices = np.flatnonzero(may_hit)
        distances = _intersect_solid(
            room, instance_id, _select_rays(origins, indices), _select_rays(directions, indices)
        )
        is_closer = distances < nearest[indices]
        nearest[indices[is_closer]] = distances[is_closer]
        instance_ids[indices[is_closer]] = instance_id
    return nearest, instance_ids


def rotate_vectors(matrix: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """matrix @ columns without BLAS, whose threads would contend with those that render other frames."""
    return np.einsum("ij,jp->ip", matrix, columns)


def compute_outward_normals(local_points: np.ndarray, size: np.ndarray, shape: int) -> np.ndarray:
    """Unit normals (3, P) at (3, P) points on a solid's surface, both in the object frame."""
    half_size = size[:, None] / 2
    unit_points = local_points / half_size
    axes = QUADRIC_AXES[shape]
    # The surface is where the largest of these norms is 1.
    norms = np.abs(unit_points)
    norms[axes] = np.sqrt(_compute_dot(unit_points[axes], unit_points[axes]))
    gradient = unit_points / half_size * (norms == norms.max(0))
    return gradient / np.sqrt(_compute_dot(gradient, gradient))


def _select_rays(columns: np.ndarray, indices: np.ndarray) -> np.ndarray:
    return columns if columns.shape[1] == 1 else columns.take(indices, axis=1)


def _transform_to_unit_frame(
    room: Room, instance_id: int, origins: np.ndarray, directions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """In the unit frame, a solid is the cube [-1, 1]³ intersected with the unit quadric over its QUADRIC_AXES."""
    to_unit = room.rotations[instance_id].T * (2 / room.sizes[instance_id])[:, None]
    return rotate_vectors(to_unit, origins - room.centres[instance_id, :, None]), rotate_vectors(to_unit, directions)


@np.errstate(divide="ignore", invalid="ignore")
def _intersect_walls(room: Room, rays: np.ndarray) -> np.ndarray:
    """(P,): the depth at which each camera ray exits the room."""
    origins, directions = _transform_to_unit_frame(room, 0, CAMERA_ORIGIN, rays)
    return ((np.copysign(np.float32(1), directions) - origins) / directions).min(0)


@np.errstate(divide="ignore", invalid="ignore")
def _intersect_solid(room: Room, instance_id: int, origins: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """(P,): the ray parameter at which each ray enters the solid, by the slab method; infinity for a miss."""
    origins, directions = _transform_to_unit_frame(room, instance_id, origins, directions)
    t_low = (-1 - origins) / directions
    t_high = (1 - origins) / directions
    t_enter = np.minimum(t_low, t_high).max(0)
    t_exit = np.maximum(t_low, t_high).min(0)
    if axes := QUADRIC_AXES[room.shapes[instance_id]]:
        origins = origins[axes]
        directions = directions[axes]
        # a·t² + 2b·t + c = 0
        a = _compute_dot(directions, directions).clip(min=1e-12)
        b = _compute_dot(origins, directions)
        c = _compute_dot(origins, origins) - 1
        root = np.sqrt(b * b - a * c)  # NaN where the ray misses, which fails the comparison below.
        t_enter = np.maximum(t_enter, (-b - root) / a)
        t_exit = np.minimum(t_exit, (root - b) / a)
    return np.where((t_enter <= t_exit) & (t_enter > 0), t_enter, np.float32(np.inf))


def _compute_dot(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return (first * second).sum(0)
