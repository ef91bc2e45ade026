"""Registration of depth to the colour camera.

Colour is never resampled, so labels drawn on the raw images, and predicted masks, keep their pixels. Depth is projected
through the colour lens's distortion instead.
"""

import threading
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.geometry.calibration import Calibration, Camera, Size, has_same_aspect
from rgbd_ssl.geometry.depth_warp import DepthWarp, create_pixel_lattice, transform_slopes
from rgbd_ssl.geometry.resize import resize_nearest

__all__ = ["Calibration", "Camera", "Registration"]

REFERENCE_DEPTH_M = 0.5
MIN_DISPLACEMENT_PIXELS = 0.25
MIN_DISPLACEMENT_WITHOUT_EXTRINSICS = 0.02
"""As a fraction of the image's longer side. An unknown baseline causes errors of this size anyway."""
_WARP_LOCK = threading.Lock()


class Registration:
    """Thread-safe and picklable: the lookup tables are built on first use, in a cache of the process."""

    def __init__(self, calibration: Calibration) -> None:
        self.calibration = calibration

    def __repr__(self) -> str:
        return f"Registration({self.calibration})"

    def get_intrinsics(self, size: Size) -> Tensor | None:
        """(3, 3) float32 intrinsics of colour images of `size`."""
        camera = self.calibration.colour
        return None if camera is None else torch.from_numpy(camera.resize_camera(size).intrinsics).float()

    def is_warp_required(self, colour_size: Size, depth_size: Size) -> bool:
        """Whether depth images of `depth_size` are in another camera than the colour images."""
        return _resolve_cameras(self.calibration, colour_size, depth_size) is not None

    def register_frame(
        self, frame_rgb: Tensor, depth_m: Tensor, labels: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
        """Return (`frame_rgb`, depth in the colour camera, `labels`, the colour camera's intrinsics).

        `frame_rgb` is (3, H, W) and `depth_m` (1, h, w) metres, 0 where unmeasured. The result's depth is (1, H, W),
        unless it cannot be registered and its aspect ratio differs: then it is returned unchanged.
        """
        size = (frame_rgb.shape[1], frame_rgb.shape[2])
        depth_size = (depth_m.shape[1], depth_m.shape[2])
        if cameras := _resolve_cameras(self.calibration, size, depth_size):
            with _WARP_LOCK:
                warp = _create_warp(cameras)
            depth_m = torch.from_numpy(warp.warp_depth(depth_m[0].float().numpy()))[None]
        elif has_same_aspect(size, depth_size):
            depth_m = resize_nearest(depth_m, size)
        return frame_rgb, depth_m, labels, self.get_intrinsics(size)


@lru_cache(maxsize=16)
def _create_warp(calibration: Calibration) -> DepthWarp:
    assert calibration.colour and calibration.depth and calibration.depth_to_colour is not None
    return DepthWarp(calibration.colour, calibration.depth, calibration.depth_to_colour)


@lru_cache(maxsize=256)
def _resolve_cameras(calibration: Calibration, colour_size: Size, depth_size: Size) -> Calibration | None:
    """`calibration` at the images' sizes and with extrinsics, or None if depth is in the colour camera already."""
    if calibration.colour is None or calibration.depth is None:
        return None
    # Drivers write registered depth at the colour's size, and keep the calibration of the raw stream beside it.
    is_colour_resized = calibration.colour.size not in (None, colour_size)
    raw_size = calibration.depth.size or depth_size
    if depth_size == colour_size != raw_size and not (is_colour_resized and has_same_aspect(raw_size, depth_size)):
        return None
    colour = calibration.colour.resize_camera(colour_size)
    depth = calibration.depth.resize_camera(depth_size)
    transform = np.eye(4) if calibration.depth_to_colour is None else calibration.depth_to_colour
    if has_same_aspect(colour_size, depth_size):
        pixels = create_pixel_lattice(depth_size, (5, 5))
        slopes = transform_slopes(depth.unproject_pixels(pixels), transform, REFERENCE_DEPTH_M)[:2]
        resized_pixels = ((pixels.T + 0.5) * np.divide(colour_size, depth_size)[::-1] - 0.5).T
        displacements = np.hypot(*(colour.project_slopes(slopes) - resized_pixels))
        tolerance = MIN_DISPLACEMENT_PIXELS
        if calibration.depth_to_colour is None:
            tolerance = MIN_DISPLACEMENT_WITHOUT_EXTRINSICS * max(colour_size)
        if np.isfinite(displacements).any() and np.nanmax(displacements) < tolerance:
            return None
    return Calibration(colour, depth, transform)
