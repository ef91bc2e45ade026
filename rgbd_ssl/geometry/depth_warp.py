"""Forward warping of depth images from one camera to another, with a z-buffer.

The z-buffer is a pinhole image at the colour camera's pose, with a resolution at which one depth pixel covers 2×2
cells. A frame therefore needs one scatter and one 2×2 minimum. Both lenses' distortion, and the colour image's
resolution, are in lookup tables.
"""

import numpy as np
import torch
import torch.nn.functional as F

from rgbd_ssl.errors import require
from rgbd_ssl.geometry.calibration import Camera, Size
from rgbd_ssl.geometry.distortion import MAX_SLOPE

FOOTPRINT_PIXELS = 1.25
"""The side of the square that a depth pixel covers. The overlap closes slanted surfaces, which parallax stretches."""
NEAR_PLANE_M = 0.1
"""Nearer points that only their parallax brings into the colour camera's view are dropped."""
LATTICE_STEP_PIXELS = 4
BORDER_CELLS = 2
"""Points outside the colour camera's view are clamped into this border."""
CHUNK_POINTS = 32_768
"""Keeps the intermediate arrays in the CPU's cache."""
MAX_CELLS = 2**26


def create_pixel_lattice(size: Size, shape: Size) -> np.ndarray:
    """(2, *shape): columns and rows, evenly spaced over an image of `size`."""
    return np.stack(np.meshgrid(np.linspace(0, size[1] - 1, shape[1]), np.linspace(0, size[0] - 1, shape[0])))


def transform_slopes(slopes: np.ndarray, transform: np.ndarray, depth_m: float = np.inf) -> np.ndarray:
    """(3, ...): the rays (x/z, y/z) of (2, ...) `slopes` at `depth_m` after `transform`, and z's scale factor."""
    x, y = slopes
    x, y, z = (row[0] * x + row[1] * y + row[2] + row[3] / depth_m for row in transform[:3])
    z = np.where(z > 1e-3, z, np.nan)
    return np.stack([x / z, y / z, z])


def _compute_image_slopes(camera: Camera, size: Size) -> np.ndarray:
    """(2, H, W): each pixel's ray. Distortion is smooth, so it is inverted on a lattice and interpolated."""
    shape = (size[0] // LATTICE_STEP_PIXELS + 2, size[1] // LATTICE_STEP_PIXELS + 2)
    slopes = torch.from_numpy(camera.unproject_pixels(create_pixel_lattice(size, shape))).float()
    return F.interpolate(slopes[None], size, mode="bilinear", align_corners=True)[0].numpy()


def _get_bounds(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The minimum and the maximum, (2,) each, of (2, ...) points, ignoring NaN."""
    rows = points.reshape(2, -1)
    require(np.isfinite(rows).any(), "The calibrated cameras have no common view. Check the extrinsics.")
    return np.nanmin(rows, axis=1), np.nanmax(rows, axis=1)


def _sample_depth_camera(camera: Camera, size: Size, visible_slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A pinhole grid over `visible_slopes`: (2, h, w) rays, NaN outside the image, and (h, w) flat pixel indices."""
    pinhole = Camera(camera.intrinsics)
    image_slopes = camera.unproject_pixels(create_pixel_lattice(size, (33, 33)))
    image_low, image_high = _get_bounds(pinhole.project_slopes(image_slopes))
    visible_low, visible_high = _get_bounds(pinhole.project_slopes(visible_slopes.clip(-MAX_SLOPE, MAX_SLOPE)))
    low = np.floor(np.maximum(image_low, visible_low) - 1)
    high = np.ceil(np.minimum(image_high, visible_high) + 1)
    require((low < high).all(), "The calibrated cameras have no common view. Check the extrinsics.")
    require(np.prod(high - low) < MAX_CELLS, f"The depth camera's distortion {camera.distortion} is implausible.")
    grid = np.stack(np.meshgrid(np.arange(low[0], high[0] + 1), np.arange(low[1], high[1] + 1)))
    slopes = pinhole.unproject_pixels(grid)
    columns, rows = np.rint(camera.project_slopes(slopes))
    is_inside = (columns >= 0) & (columns < size[1]) & (rows >= 0) & (rows < size[0])
    return np.where(is_inside, slopes, np.nan), np.where(is_inside, rows * size[1] + columns, 0).astype(np.intp)


class DepthWarp:
    """The lookup tables for one pair of cameras, whose `size` must be set. Immutable, and so thread-safe."""

    def __init__(self, colour: Camera, depth: Camera, depth_to_colour: np.ndarray) -> None:
        assert colour.size and depth.size
        colour_slopes = _compute_image_slopes(colour, colour.size)
        low, high = _get_bounds(colour_slopes)
        corners = np.stack(np.meshgrid(*zip(low, high, strict=True)))
        colour_to_depth = np.linalg.inv(depth_to_colour)
        frustum = [transform_slopes(corners, colour_to_depth, depth_m)[:2] for depth_m in (NEAR_PLANE_M, np.inf)]
        depth_slopes, source_indices = _sample_depth_camera(depth, depth.size, np.stack(frustum, axis=1))
        rays = transform_slopes(depth_slopes, depth_to_colour)

        # A pixel's extent along each axis of the colour camera, as a slope.
        extents = np.abs(np.diff(rays[:2], axis=1))[:, :, :-1] + np.abs(np.diff(rays[:2], axis=2))[:, :-1]
        inner_slopes = rays[:2, :-1, :-1]
        is_in_view = (inner_slopes.clip(low[:, None, None], high[:, None, None]) == inner_slopes).all(0)
        cells_per_slope = 2 / (FOOTPRINT_PIXELS * _get_bounds(np.where(is_in_view, extents, np.nan))[1])
        origin = BORDER_CELLS - low * cells_per_slope
        self.width, self.height = (int(count) + 2 * BORDER_CELLS + 2 for count in (high - low) * cells_per_slope)
        require(
            self.width * self.height < MAX_CELLS,
            f"The focal lengths {depth.intrinsics[0, 0]:g} (depth) and {colour.intrinsics[0, 0]:g} (colour) "
            "are implausible together. State both in pixels.",
        )

        is_valid = np.isfinite(rays[2])
        slopes = rays[:2, is_valid]
        translation = depth_to_colour[:3, 3]
        self.source_indices = source_indices[is_valid]
        self.z_scales = rays[2, is_valid].astype(np.float32)
        self.z_offset_m = np.float32(translation[2])
        # A point at depth z in the colour camera lands at cell = far_cell + parallax / z.
        self.far_cells = (slopes * cells_per_slope[:, None] + origin[:, None]).astype(np.float32, order="C")
        parallax = (translation[:2, None] - slopes * translation[2]) * cells_per_slope[:, None]
        self.parallax = parallax.astype(np.float32, order="C")

        # Block (i, j) of 2×2 cells holds the points within one cell of (i + 1, j + 1). Block 0 is kept empty.
        columns, rows = (np.rint(colour_slopes[axis] * cells_per_slope[axis] + origin[axis] - 1) for axis in (0, 1))
        self.block_indices = np.nan_to_num(rows * self.width + columns).astype(np.intp)

    def warp_depth(self, depth_m: np.ndarray) -> np.ndarray:
        """(h, w) float32 metres in the depth camera to (H, W) in the colour camera; 0 where nothing was measured."""
        # A cell holds -z. As int32, these bits increase with z and stay below those of an empty cell, 0.
        z_buffer = np.zeros(self.height * self.width, np.int32)
        values = depth_m.ravel()
        for start in range(0, len(self.source_indices), CHUNK_POINTS):
            self._scatter_points(values, slice(start, start + CHUNK_POINTS), z_buffer)
        for start in range(0, len(z_buffer), CHUNK_POINTS):
            cells = z_buffer[start : start + CHUNK_POINTS + self.width + 1]
            pairs = np.minimum(cells[:-1], cells[1:])
            blocks = cells[: max(0, len(pairs) - self.width)]
            np.minimum(pairs[: len(blocks)], pairs[self.width :], out=blocks)
        z_buffer[0] = 0
        registered = z_buffer.take(self.block_indices, mode="wrap").view(np.float32)
        return np.abs(registered, out=registered)

    def _scatter_points(self, values: np.ndarray, chunk: slice, z_buffer: np.ndarray) -> None:
        z = values.take(self.source_indices[chunk], mode="wrap")
        is_measured = z > 0
        z *= self.z_scales[chunk]
        z += self.z_offset_m
        is_measured &= z > 0
        cells = self.parallax[:, chunk] / np.maximum(z, np.float32(1e-6))
        cells += self.far_cells[:, chunk]
        columns = cells[0].clip(0, self.width - 1).astype(np.int32)
        indices = cells[1].clip(0, self.height - 1).astype(np.int32)
        indices *= self.width
        indices += columns
        keys = np.negative(z, out=z).view(np.int32)
        keys *= is_measured
        np.minimum.at(z_buffer, indices.astype(np.intp), keys)
