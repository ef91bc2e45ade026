"""Heuristics that infer the unit of an integer depth image from its values."""

import numpy as np

KINECT_STEP_MM = 2.85e-6
"""A Kinect v1 or an Xtion resolves depth z in steps of this times z², both in millimetres."""
MIN_MILLIMETRE_STEP = 0.45e-6
MIN_VGA_MILLIMETRE_STEP = 0.68e-6
"""The finest such coefficients of RealSense D400 cameras in millimetres: at any resolution, and up to 640 wide."""
MIN_LEVEL_COUNT = 48
MAX_SENSOR_MEDIAN_MM = 10_000


def estimate_step_coefficient(values: np.ndarray) -> float | None:
    """The coefficient c if the distinct `values` z are c·z² apart, as with a disparity sensor, and otherwise None."""
    levels = np.unique(values).astype(np.float64)
    if len(levels) < MIN_LEVEL_COUNT:
        return None
    near, far = np.percentile(levels, [25, 75])
    low, median, high = np.percentile(np.diff(levels) / levels[1:] ** 2, [25, 50, 75])
    # Over this range of depths, the quartiles of uniform steps would be at least 1.69 times apart.
    return float(median) if far / near > 1.3 and high / low < 1.4 else None


def has_submillimetre_steps(values: np.ndarray, width: int) -> bool:
    """Whether the quantisation steps are too fine for a sensor that stores millimetres."""
    coefficient = estimate_step_coefficient(values)
    if coefficient is None or coefficient >= MIN_VGA_MILLIMETRE_STEP:
        return False
    is_multiplied_by_five = np.mean(np.diff(np.unique(values)) % 5 == 0) > 0.6
    return bool(
        coefficient < MIN_MILLIMETRE_STEP or is_multiplied_by_five or (width <= 640 and np.median(values) > 3000)
    )


def is_outdoor_lidar(is_measured: np.ndarray, values: np.ndarray) -> bool:
    """Whether the image holds scattered points whose range fits KITTI's 1/256 m: 40 m or more, and under 128 m."""
    boundary_count = np.count_nonzero(is_measured[1:] != is_measured[:-1])
    is_scattered = values.size < 0.4 * is_measured.size and boundary_count > 0.4 * values.size
    height, width = is_measured.shape
    return bool(is_scattered and values.max() < 128 * 256 and (values.max() > 40 * 256 or width > 2.5 * height))


def is_beyond_sensor_range(values: np.ndarray) -> bool:
    """Whether a scene, read as millimetres, lies mostly beyond the range of RGB-D cameras."""
    return bool(np.median(values) > MAX_SENSOR_MEDIAN_MM and len(np.unique(values)) >= MIN_LEVEL_COUNT)
