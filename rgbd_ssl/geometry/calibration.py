"""A calibrated camera, and a rig of a colour camera and a depth camera."""

from dataclasses import dataclass, replace

import numpy as np

from rgbd_ssl.errors import require
from rgbd_ssl.geometry.distortion import (
    MAX_COEFFICIENT_COUNTS,
    compute_radial_profile,
    distort_points,
    normalise_model_name,
    undistort_points,
)

ASPECT_TOLERANCE = 0.02

type Size = tuple[int, int]
"""Height and width in pixels."""


def has_same_aspect(size: Size, other: Size) -> bool:
    return abs(size[0] * other[1] / (size[1] * other[0]) - 1) <= ASPECT_TOLERANCE


def check_transform(transform: np.ndarray) -> None:
    """Raise unless the (4, 4) `transform` is rigid."""
    rotation = transform[:3, :3]
    require(
        np.isfinite(transform).all()
        and np.allclose(transform[3], [0, 0, 0, 1])
        and np.allclose(rotation @ rotation.T, np.eye(3), atol=0.02)
        and np.linalg.det(rotation) > 0,
        f"The extrinsics must be a rotation and a translation, got {transform.round(4).tolist()}.",
    )


@dataclass(frozen=True, eq=False)
class Camera:
    """Pixel centres are at integer coordinates, x points right, y down and z forward, as in OpenCV."""

    intrinsics: np.ndarray
    """(3, 3) float64, pixels."""
    size: Size | None = None
    """The image size that `intrinsics` belong to, if stated."""
    distortion: tuple[float, ...] = ()
    """In OpenCV's order: k1, k2, p1, p2, k3, k4, k5, k6, s1 to s4; k1 to k4 for `equidistant`."""
    model: str = "plumb_bob"
    """A key of `MAX_COEFFICIENT_COUNTS`, or another tool's name for one."""

    def __post_init__(self) -> None:
        matrix = np.array(self.intrinsics, np.float64).reshape(3, 3)
        require(
            np.isfinite(matrix).all() and (matrix.diagonal() > 0).all() and matrix[2].tolist() == [0, 0, 1],
            f"Intrinsics must have the rows 'fx 0 cx', '0 fy cy', '0 0 1' with fx, fy > 0, got {matrix.tolist()}.",
        )
        require(
            self.size is None or all(1 <= side < 2**16 for side in self.size),
            f"An image size must be 1 to 65535 pixels, got {self.size}.",
        )
        coefficients = tuple(np.trim_zeros(np.array(self.distortion, np.float64).ravel(), "b").tolist())
        model = normalise_model_name(self.model)
        if not coefficients and model != "equidistant":
            model = "plumb_bob"
        require(
            model in MAX_COEFFICIENT_COUNTS,
            f"The distortion model must be one of {', '.join(MAX_COEFFICIENT_COUNTS)}, got {self.model!r}.",
        )
        require(
            len(coefficients) <= MAX_COEFFICIENT_COUNTS[model] and np.isfinite(coefficients).all(),
            f"{model} takes up to {MAX_COEFFICIENT_COUNTS[model]} finite coefficients, got {list(coefficients)}.",
        )
        require(not any(coefficients[12:]), f"Tilted sensors are not supported, got the coefficients {coefficients}.")
        object.__setattr__(self, "intrinsics", matrix)
        object.__setattr__(self, "size", self.size and (int(self.size[0]), int(self.size[1])))
        object.__setattr__(self, "distortion", coefficients)
        object.__setattr__(self, "model", model)

    def __repr__(self) -> str:
        """Exact, so that it can be part of a fingerprint."""
        return f"Camera({self.intrinsics.tolist()}, {self.size}, {self.distortion}, {self.model!r})"

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    @property
    def is_pinhole(self) -> bool:
        return not self.distortion and self.model == "plumb_bob"

    def resize_camera(self, size: Size) -> "Camera":
        """The camera of images that were resized to `size`. Without a stated size, the intrinsics stay."""
        height, width = self.size or size
        require(
            has_same_aspect(size, (height, width)),
            f"The calibration is for images of {width}×{height}, but they are {size[1]}×{size[0]}. "
            "Calibrate at the recorded resolution, or correct the size and the intrinsics.",
        )
        scale_x = size[1] / width
        scale_y = size[0] / height
        resize = np.array([[scale_x, 0, (scale_x - 1) / 2], [0, scale_y, (scale_y - 1) / 2], [0, 0, 1]])
        return replace(self, intrinsics=resize @ self.intrinsics, size=size)

    def project_slopes(self, slopes: np.ndarray) -> np.ndarray:
        """(2, ...) rays as (x/z, y/z) to pixels (column, row). NaN where the distortion model is not valid."""
        if not self.is_pinhole:
            max_slope = compute_radial_profile(self.model, self.distortion)[0][-1]
            slopes = np.where(np.hypot(*slopes) <= max_slope, slopes, np.nan)
            slopes = distort_points(slopes, self.model, self.distortion)
        (fx, skew, cx), (_, fy, cy), _ = self.intrinsics
        return np.stack([fx * slopes[0] + skew * slopes[1] + cx, fy * slopes[1] + cy])

    def unproject_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """The inverse of `project_slopes`."""
        (fx, skew, cx), (_, fy, cy), _ = self.intrinsics
        y = (pixels[1] - cy) / fy
        slopes = np.stack([(pixels[0] - cx - skew * y) / fx, y])
        return slopes if self.is_pinhole else undistort_points(slopes, self.model, self.distortion)


@dataclass(frozen=True, eq=False)
class Calibration:
    colour: Camera | None
    depth: Camera | None = None
    """None if depth is registered to the colour camera."""
    depth_to_colour: np.ndarray | None = None
    """(4, 4), metres: maps points from the depth camera's frame to the colour camera's. None if unknown."""

    def __post_init__(self) -> None:
        if self.depth_to_colour is not None:
            transform = np.array(self.depth_to_colour, np.float64).reshape(4, 4)
            check_transform(transform)
            object.__setattr__(self, "depth_to_colour", transform)

    def __repr__(self) -> str:
        """Exact, so that it can be part of a fingerprint."""
        transform = None if self.depth_to_colour is None else self.depth_to_colour.tolist()
        return f"Calibration({self.colour}, {self.depth}, {transform})"

    def __eq__(self, other: object) -> bool:
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))
