"""Floating objects in front of background clutter, parameterised by the factors of Benschop's thesis."""

import colorsys
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.geometry.cameras import compute_pixel_rays, create_centred_intrinsics
from rgbd_ssl.scenes.rays import cast_among_solids, cast_rays, rotate_vectors
from rgbd_ssl.scenes.rooms import BOX, CYLINDER, ELLIPSOID, Room, create_rotation
from rgbd_ssl.scenes.shading import sample_surfaces, shade_surfaces

UNIT_M = 0.05
"""The thesis's length unit in metres."""
FIELD_OF_VIEW_DEG = 30.0
OBJECT_DISTANCE_M = 75 * UNIT_M
WALL_DISTANCE_M = 110 * UNIT_M
SHAPES = {
    "cube": (BOX, (0.34, 0.34, 0.34)),
    "carton": (BOX, (0.24, 0.48, 0.16)),
    "ball": (ELLIPSOID, (0.44, 0.44, 0.44)),
    "loaf": (ELLIPSOID, (0.56, 0.28, 0.28)),
    "tin": (CYLINDER, (0.44, 0.24, 0.44)),
    "tube": (CYLINDER, (0.2, 0.52, 0.2)),
}
OBJECT_CLASSES = ("background", *(f"{texture} {name}" for texture in ("plain", "striped") for name in SHAPES))
OBJECT_COUNT = 6
OBJECT_GRID_SIZE = 3
CLUTTER_GRID_SIZE = 5
SHADOW_BIAS_M = 0.004
"""Shadow rays start this far above the surface, so that it does not shadow itself."""


class Factors(NamedTuple):
    distance: tuple[float, float] = (72.5, 77.5)
    """The range of the objects' distances, in the thesis's units. It changes only the depth map."""
    background: str = "white"
    """white, coloured or textured."""
    light_angle: float = 0.0
    """Degrees to the right of the camera's axis."""
    light: tuple[float, float, float] = (1.0, 1.0, 1.0)
    """The RGB gain of the light."""
    scale: float = 1.0
    """A factor on the objects' sizes."""
    rotation: float = 0.0
    """Degrees of extra rotation of each object about a random axis."""
    viewpoint: float = 0.0
    """Degrees that the camera orbits around the objects."""
    occluders: int = 0
    """The number of bars in front of the objects."""


class _Solid(NamedTuple):
    centre: np.ndarray
    size: np.ndarray
    rotation: np.ndarray
    shape: int
    label: int
    colours: np.ndarray
    frequencies: np.ndarray


def render_objects(factors: Factors, seed: int, index: int, size: tuple[int, int]) -> tuple[Tensor, Tensor, Tensor]:
    """Colour (3, H, W), depth (1, H, W) in metres and labels (H, W), determined by `factors` and (seed, index)."""
    # Independent streams, so that changing one factor leaves the other random values unchanged.
    generators = np.random.default_rng([seed, index, 1]).spawn(5)
    object_generator, clutter_generator, texture_generator, occluder_generator, distance_generator = generators
    solids = _sample_background(clutter_generator, texture_generator, factors.background)
    solids += _sample_objects(object_generator, factors)
    solids += [_sample_occluder(occluder_generator) for _ in range(factors.occluders)]
    room = _create_room(solids, math.radians(factors.viewpoint), math.radians(factors.light_angle))

    rays = compute_pixel_rays(create_centred_intrinsics(*size, FIELD_OF_VIEW_DEG), *size).numpy()
    depth, instance_ids = cast_rays(room, rays)
    points = rays * depth
    surfaces = sample_surfaces(room, instance_ids, points)
    shadow_distances, _ = cast_among_solids(room, points + SHADOW_BIAS_M * surfaces.normals, room.light[:, None])
    cosines = rotate_vectors(room.light[None], surfaces.normals) * np.isinf(shadow_distances)
    rgb = shade_surfaces(surfaces.albedo * np.array(factors.light, np.float32)[:, None], cosines)

    # Scaling an object about the camera changes its depth but not its projection.
    distances = UNIT_M * distance_generator.uniform(*factors.distance, len(solids))
    depth_scales = [
        distance / solid.centre[2] if solid.label else 1.0 for distance, solid in zip(distances, solids, strict=True)
    ]
    depth = depth * np.array(depth_scales, np.float32)[instance_ids]
    labels = room.classes.astype(np.uint8)[instance_ids]
    return (
        torch.from_numpy(rgb).view(3, *size),
        torch.from_numpy(depth).view(1, *size),
        torch.from_numpy(labels).view(size),
    )


def _create_room(solids: list[_Solid], viewpoint: float, light_angle: float) -> Room:
    """`solids` in the frame of the orbited camera. Angles are in radians, and the room's `light` is a direction."""
    centres, sizes, rotations, shapes, labels, colours, frequencies = map(np.array, zip(*solids, strict=True))
    orbit = create_rotation(1, viewpoint)
    pivot = np.array([0, 0, OBJECT_DISTANCE_M])
    texture_ids = [0, 0, *range(len(solids))]  # The floor and the ceiling have the wall's texture.
    return Room(
        centres=(centres - pivot) @ orbit.T + pivot,
        sizes=sizes,
        rotations=orbit @ rotations,
        shapes=shapes,
        classes=labels,
        colours=colours[texture_ids],
        frequencies=frequencies[texture_ids],
        light=orbit @ (math.sin(light_angle), 0, -math.cos(light_angle)),
    ).convert_to_float32()


def _sample_rotation(generator: np.random.Generator, max_angle: float) -> np.ndarray:
    x, y, z = generator.uniform(-max_angle, max_angle, 3)
    return create_rotation(2, z) @ create_rotation(1, y) @ create_rotation(0, x)


def _sample_centres(
    generator: np.random.Generator, cells: np.ndarray, grid_size: int, distances: np.ndarray
) -> np.ndarray:
    """(N, 3) points at `distances`, which project near the centres of `cells` of a square grid over the image."""
    jitter = generator.uniform(0.35, 0.65, (len(cells), 2))
    fractions = (np.stack(np.divmod(cells, grid_size), axis=1) + jitter) / grid_size
    slopes = (2 * fractions - 1) * math.tan(math.radians(FIELD_OF_VIEW_DEG) / 2)
    return np.concatenate([slopes, np.ones((len(cells), 1))], axis=1) * distances[:, None]


def _sample_objects(generator: np.random.Generator, factors: Factors) -> list[_Solid]:
    cells = generator.permutation(OBJECT_GRID_SIZE**2)[:OBJECT_COUNT]
    solids = []
    for centre in _sample_centres(generator, cells, OBJECT_GRID_SIZE, np.full(OBJECT_COUNT, OBJECT_DISTANCE_M)):
        label = int(generator.integers(1, len(OBJECT_CLASSES)))
        is_striped, shape_index = divmod(label - 1, len(SHAPES))
        shape, nominal_size = list(SHAPES.values())[shape_index]
        colour = np.array(colorsys.hsv_to_rgb((label - 1) / (len(OBJECT_CLASSES) - 1), 0.75, 0.9))
        basis = _sample_rotation(generator, math.pi)
        extra_rotation = basis @ create_rotation(0, math.radians(factors.rotation)) @ basis.T
        rotation = extra_rotation @ _sample_rotation(generator, 0.45)
        size = np.multiply(nominal_size, factors.scale * generator.uniform(0.9, 1.1))
        frequencies = np.array([0, 36.0 / factors.scale if is_striped else 0.0, 0])
        solids.append(_Solid(centre, size, rotation, shape, label, np.stack([0.45 * colour, colour]), frequencies))
    return solids


def _sample_background(
    generator: np.random.Generator, texture_generator: np.random.Generator, background: str
) -> list[_Solid]:
    """The wall, then the clutter, which is entirely behind the farthest object."""
    count = CLUTTER_GRID_SIZE**2
    distances = generator.uniform(5.3, WALL_DISTANCE_M, count)
    geometries = [(np.zeros(3), np.array([200, 200, 2 * WALL_DISTANCE_M]), np.eye(3), BOX)]
    for centre in _sample_centres(generator, np.arange(count), CLUTTER_GRID_SIZE, distances):
        size = generator.uniform(0.25, 0.55, 3)
        rotation = _sample_rotation(generator, math.pi)
        geometries.append((centre, size, rotation, int(generator.integers(3))))
    return [_Solid(*geometry, 0, *_sample_texture(texture_generator, background)) for geometry in geometries]


def _sample_texture(generator: np.random.Generator, background: str) -> tuple[np.ndarray, np.ndarray]:
    """A background solid's colours (2, 3) and frequencies (3,)."""
    colours = np.full((2, 3), 0.92)
    frequencies = np.zeros(3)
    if background == "coloured":
        colours[:] = generator.uniform(0.1, 0.95, 3)
    elif background == "textured":
        colours = generator.uniform([(0, 0.15, 0), (0.15, 0.5, 0.1)], [(0.15, 0.4, 0.15), (0.5, 0.9, 0.4)])
        frequencies = generator.uniform(20, 60, 3)
    return colours, frequencies


def _sample_occluder(generator: np.random.Generator) -> _Solid:
    centre = generator.uniform((-0.6, -0.6, 2.9), (0.6, 0.6, 3.2))
    rotation = create_rotation(2, generator.uniform(0, math.pi))
    return _Solid(centre, np.array([0.07, 1.2, 0.07]), rotation, CYLINDER, 0, np.full((2, 3), 0.92), np.zeros(3))
