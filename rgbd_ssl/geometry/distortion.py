"""Lens distortion models. Coordinates are normalised: (x/z, y/z) in the camera frame."""

from collections.abc import Sequence

import numpy as np

MAX_COEFFICIENT_COUNTS = {
    "plumb_bob": 14,
    "rational_polynomial": 14,
    "modified_brown_conrady": 5,
    "equidistant": 4,
    "ftheta": 1,
}
MODEL_ALIASES = {
    "plumb_bob": ("", "none", "pinhole", "radtan", "radial_tangential", "brown_conrady", "opencv", "full_opencv"),
    "equidistant": ("equi", "fisheye", "opencv_fisheye", "kannala_brandt", "kannala_brandt4", "kannalabrandt8"),
    # rs2_project_point_to_pixel applies one formula to both.
    "modified_brown_conrady": ("inverse_brown_conrady",),
    "ftheta": ("f_theta", "fov"),
}
MAX_SLOPE = 4.0
"""Rays beyond 76° from the optical axis are dropped, since a pinhole image of them grows without bound."""
NEWTON_STEPS = 12


def normalise_model_name(name: str) -> str:
    """The key of `MAX_COEFFICIENT_COUNTS` for a name that ROS, Kalibr, COLMAP or RealSense uses, if there is one."""
    name = name.strip().lower().replace("-", "_").replace(" ", "_")
    name = name.removeprefix("rs2_").removeprefix("distortion.").removeprefix("distortion_")
    return next((model for model, aliases in MODEL_ALIASES.items() if name in aliases), name)


def distort_points(points: np.ndarray, model: str, coefficients: Sequence[float]) -> np.ndarray:
    """(2, ...) pinhole coordinates to distorted ones. Missing `coefficients` are 0."""
    x, y = points
    r2 = x * x + y * y
    padded = [*coefficients, *[0.0] * 12]
    if model in ("equidistant", "ftheta"):
        radius = np.sqrt(r2).clip(1e-9)
        if model == "ftheta":
            return points * (np.arctan(2 * radius * np.tan(padded[0] / 2)) / padded[0] / radius)
        angle = np.arctan(radius)
        return points * (angle * np.polyval([*padded[3::-1], 1], angle * angle) / radius)
    k1, k2, p1, p2, k3, k4, k5, k6, s1, s2, s3, s4 = padded[:12]
    radial = np.polyval([k3, k2, k1, 1], r2) / np.polyval([k6, k5, k4, 1], r2)
    if model == "modified_brown_conrady":
        x, y = points * radial
        radial = 1.0
    return np.stack([
        x * radial + 2 * p1 * x * y + p2 * (r2 + 2 * x * x) + r2 * (s1 + s2 * r2),
        y * radial + 2 * p2 * x * y + p1 * (r2 + 2 * y * y) + r2 * (s3 + s4 * r2),
    ])  # fmt: skip


def compute_radial_profile(model: str, coefficients: Sequence[float]) -> tuple[np.ndarray, np.ndarray]:
    """Pinhole radii and their distorted radii, up to where a polynomial model stops increasing and folds back."""
    radii = np.linspace(0, MAX_SLOPE, 801)
    zeros = np.zeros_like(radii)
    with np.errstate(all="ignore"):
        right, left = (distort_points(np.stack([sign * radii, zeros]), model, coefficients)[0] for sign in (1, -1))
    distorted_radii = (right - left) / 2
    is_increasing = np.append(np.diff(distorted_radii) > 0, False)
    count = int(is_increasing.argmin()) + 1
    return radii[:count], distorted_radii[:count]


def undistort_points(points: np.ndarray, model: str, coefficients: Sequence[float]) -> np.ndarray:
    """The inverse of `distort_points`, by Newton's method. NaN for points that no ray maps to."""
    radii, distorted_radii = compute_radial_profile(model, coefficients)
    radius = np.hypot(*points).clip(1e-9)
    estimate = points * (np.interp(radius, distorted_radii, radii) / radius)
    step = 1e-6
    with np.errstate(all="ignore"):
        for _ in range(NEWTON_STEPS):
            x, y = estimate
            distorted = distort_points(estimate, model, coefficients)
            error_x, error_y = distorted - points
            has_converged = np.hypot(error_x, error_y) < 1e-7
            if has_converged.all():
                break
            a, c = (distort_points(np.stack([x + step, y]), model, coefficients) - distorted) / step
            b, d = (distort_points(np.stack([x, y + step]), model, coefficients) - distorted) / step
            estimate = estimate - np.stack([d * error_x - b * error_y, a * error_y - c * error_x]) / (a * d - b * c)
        return np.where(has_converged & (np.hypot(*estimate) <= radii[-1]), estimate, np.nan)
