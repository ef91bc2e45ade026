"""Random rooms: layout, textures and lighting."""

import math
from typing import NamedTuple

import numpy as np

BOX, ELLIPSOID, CYLINDER = range(3)
WALL, FLOOR, CEILING = range(3)
SOLIDS = {
    "crate": (BOX, (0.55, 0.5, 0.55)),
    "cabinet": (BOX, (0.8, 1.4, 0.45)),
    "bench": (BOX, (1.3, 0.4, 0.45)),
    "ball": (ELLIPSOID, (0.55, 0.55, 0.55)),
    "drum": (CYLINDER, (0.6, 0.7, 0.6)),
    "post": (CYLINDER, (0.25, 1.5, 0.25)),
}
"""The shape and the nominal size in metres of each object class."""
CLASS_NAMES = ("wall", "floor", "ceiling", *SOLIDS)
SOLIDS_PER_ROOM = 6


class Room(NamedTuple):
    """N instances in the camera frame, in metres. Instance 0 is the room's own box; the others are solids."""

    centres: np.ndarray  # (N, 3)
    sizes: np.ndarray  # (N, 3)
    rotations: np.ndarray  # (N, 3, 3), object to camera
    shapes: np.ndarray  # (N,)
    classes: np.ndarray  # (N,)
    colours: np.ndarray  # (N + 2, 2, 3): the two texture colours of the wall, floor, ceiling and each solid
    frequencies: np.ndarray  # (N + 2, 3): the texture's radians per metre along each axis
    light: np.ndarray  # (3,): a point light's position

    def convert_to_float32(self) -> "Room":
        return Room(*(array.astype(np.float32) if array.dtype.kind == "f" else array for array in self))


def create_rotation(axis: int, angle: float) -> np.ndarray:
    """(3, 3) rotation by `angle` radians about the x (0), y (1) or z (2) axis."""
    first = (axis + 1) % 3
    second = (axis + 2) % 3
    matrix = np.eye(3)
    matrix[first, first] = math.cos(angle)
    matrix[second, second] = math.cos(angle)
    matrix[second, first] = math.sin(angle)
    matrix[first, second] = -math.sin(angle)
    return matrix


def sample_room(seed: int, index: int, tilted: float = 0.0) -> Room:
    """The room determined by (seed, index). Each solid is tilted by up to 45° with probability `tilted`."""
    generator = np.random.default_rng([seed, index])
    floor_y = generator.uniform(1.1, 1.6)
    room_size = generator.uniform((5.5, 2.5, 7.0), (7.5, 3.2, 9.0))
    centres = [(0.0, floor_y - room_size[1] / 2, room_size[2] / 2 - 1)]
    sizes = [room_size]
    rotations = [np.eye(3)]
    shapes = [BOX]
    classes = [WALL]
    # Each solid occupies a different cell of a 3×3 floor grid, so that solids do not intersect.
    for cell in generator.permutation(9)[:SOLIDS_PER_ROOM]:
        name = str(generator.choice(list(SOLIDS)))
        shape, nominal_size = SOLIDS[name]
        size = np.multiply(nominal_size, generator.uniform(0.75, 1.0) * generator.uniform(0.9, 1.0, 3))
        margin = max(0.0, 1.4 - math.hypot(size[0], size[2])) / 2
        x, z = (1.4 * (cell % 3 - 1), 2.4 + 1.4 * (cell // 3)) + generator.uniform(-margin, margin, 2)
        centres.append((x, floor_y - size[1] / 2, z))
        sizes.append(size)
        rotations.append(create_rotation(1, generator.uniform(0, 2 * math.pi)))
        shapes.append(shape)
        classes.append(CLASS_NAMES.index(name))

    roll = create_rotation(2, generator.normal(0, 0.04))
    pitch = create_rotation(0, generator.uniform(0.05, 0.35))
    yaw = create_rotation(1, generator.uniform(-0.3, 0.3))
    to_camera = roll @ pitch @ yaw

    surface_count = len(centres) + 2
    base_colours = generator.uniform(0.25, 0.95, (surface_count, 1, 3))
    darker_colours = base_colours * generator.uniform(0.5, 1.0, (surface_count, 1, 1))
    frequencies = generator.uniform(4, 16, (surface_count, 3)) * (generator.random((surface_count, 3)) < 0.6)
    light = generator.uniform((-2.0, floor_y - 2.3, 0.0), (2.0, floor_y - 1.9, 3.0))

    for instance_id in np.flatnonzero(generator.random(SOLIDS_PER_ROOM) < tilted) + 1:
        tilt_x = create_rotation(0, generator.uniform(-0.55, 0.55))
        tilt_z = create_rotation(2, generator.uniform(-0.55, 0.55))
        rotations[instance_id] = tilt_x @ tilt_z @ rotations[instance_id]
        # The lowest corner stays on the floor.
        half_height = np.abs(rotations[instance_id][1]) @ sizes[instance_id] / 2
        x, _, z = centres[instance_id]
        centres[instance_id] = (x, floor_y - half_height, z)
    return Room(
        centres=np.array(centres) @ to_camera.T,
        sizes=np.array(sizes),
        rotations=to_camera @ np.array(rotations),
        shapes=np.array(shapes),
        classes=np.array(classes),
        colours=np.concatenate([base_colours, darker_colours], axis=1),
        frequencies=frequencies,
        light=to_camera @ light,
    ).convert_to_float32()
