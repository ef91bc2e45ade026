"""Depth units: parsing, inference from the stored values, and conversion to metres."""

import math
from collections.abc import Sequence

import numpy as np

from rgbd_ssl.data.decoders.unit_evidence import has_submillimetre_steps, is_beyond_sensor_range, is_outdoor_lidar
from rgbd_ssl.errors import InputError, UnreadableFileError

DepthUnit = str | float
"""A name from `NAMED_UNITS`, or stored units per metre."""

UNITS_PER_METRE = {"m": 1.0, "cm": 100.0, "mm": 1000.0, "sun": 1000.0}
NAMED_UNITS = (*UNITS_PER_METRE, "relative")
DEPTH_UNIT_REMEDY = "Set the depth unit (--data.depth_unit; --depth-unit in rgbd-ssl; depth_unit= or unit= in Python)"
RELATIVE_MEDIAN = 2.5
"""Relative depth is scaled to this median, typical of indoor metric depth, so that the same encoders apply."""
PLAUSIBLE_MEDIAN_M = {"mm": (0.1, 30.0), "m": (0.02, 100.0)}
SENSOR_HOLE = 65535
SAMPLE_COUNT = 8
MAX_FRAME_RATIO = 100
"""A frame whose depth differs from its dataset's by this factor is in another unit."""


def subsample_indices(count: int) -> list[int]:
    """At most `SAMPLE_COUNT` indices, evenly spaced over `count`."""
    return np.linspace(0, count - 1, min(count, SAMPLE_COUNT)).round().astype(int).tolist()


def parse_unit(unit: DepthUnit | None) -> DepthUnit | None:
    if unit is None:
        return None
    name = str(unit).strip().lower()
    if name in NAMED_UNITS:
        return name
    try:
        units_per_metre = float(name)
    except ValueError:
        units_per_metre = math.nan
    if not 0 < units_per_metre < math.inf:
        names = ", ".join(NAMED_UNITS)
        raise InputError(f"Unknown depth unit {unit!r}. Use {names}, or stored units per metre (5000).")
    return units_per_metre


def describe_unit(unit: DepthUnit) -> str:
    return unit if isinstance(unit, str) else f"1/{unit:g} m"


def is_measured(stored: np.ndarray) -> np.ndarray:
    """True where the depth is valid: positive, finite and not `SENSOR_HOLE`."""
    if stored.dtype.kind == "f":
        stored = stored.astype(np.float32, copy=False)
        return (stored > 0) & (stored != SENSOR_HOLE) & (stored < np.inf)
    return (stored > 0) & (stored != SENSOR_HOLE)


def convert_to_metres(stored: np.ndarray, unit: DepthUnit, name: object) -> np.ndarray:
    """float32 metres, 0 in holes."""
    if stored.dtype.itemsize == 1 and unit != "relative":
        raise _create_8_bit_error(name)
    if stored.dtype == np.uint16 and unit not in ("sun", "relative") and stored.max() < SENSOR_HOLE:
        return np.divide(stored, np.float32(get_units_per_metre(unit)), dtype=np.float32)  # Its holes are 0 already.
    valid_mask = is_measured(stored)
    if unit == "sun":
        if stored.dtype.kind == "f":
            raise InputError(f"{name} holds floats, but the unit 'sun' is for 16-bit files. {DEPTH_UNIT_REMEDY} to m.")
        stored = _unrotate_bits(stored)
    metres = np.where(valid_mask, stored, 0).astype(np.float32)
    if unit == "relative":
        metres *= RELATIVE_MEDIAN / np.median(metres[valid_mask]) if valid_mask.any() else 1
    else:
        metres /= np.float32(get_units_per_metre(unit))
    return metres


def infer_unit(samples: Sequence[np.ndarray], name: object) -> DepthUnit:
    """Millimetres for integers, also if they are stored as floats, and otherwise metres.

    Raises if the values of `samples` contradict that.
    """
    if sum(stored.dtype.itemsize == 1 for stored in samples) >= len(samples) / 2:
        raise _create_8_bit_error(name)
    samples = [stored for stored in samples if stored.dtype.itemsize > 1]
    float_flags = {stored.dtype.kind == "f" for stored in samples}
    if len(float_flags) > 1:
        raise InputError(f"{name} mixes integer and float depth files. {DEPTH_UNIT_REMEDY} if they share one.")
    unit = "m" if float_flags.pop() and not _has_whole_millimetres(samples) else "mm"
    values = [stored[is_measured(stored)] for stored in samples]
    values = [
        valid_values[:: 1 + valid_values.size // 50_000] if unit == "mm" else valid_values
        for valid_values in values
        if valid_values.size
    ]
    if not values:
        return unit
    if unit == "mm" and _has_rotated_bits(np.concatenate(values)):
        raise InputError(f"The depth in {name} looks like SUN RGB-D's rotated bits. {DEPTH_UNIT_REMEDY} to sun.")
    median = float(np.median([np.median(valid_values.astype(np.float32)) for valid_values in values]))
    for stored in samples:
        check_frame_scale(stored, 1.0, median, f"A frame of {name}")
    low, high = PLAUSIBLE_MEDIAN_M[unit]
    if not low <= median / UNITS_PER_METRE[unit] <= high:
        hint = "mm if they are millimetres, " if unit == "m" else ""
        raise InputError(
            f"The depth in {name} has a median of {median:g}, implausible in {unit}. "
            f"{DEPTH_UNIT_REMEDY}: {hint}the stored units per metre, or {unit} if that is right."
        )
    if unit == "m" and all(valid_values.max() == 1 for valid_values in values) and median < 1:
        raise InputError(
            f"The depth in {name} peaks at exactly 1, as if normalised. {DEPTH_UNIT_REMEDY} to relative or m."
        )
    if unit == "mm":
        _check_millimetres(samples, median, name)
    return unit


def _has_whole_millimetres(samples: Sequence[np.ndarray]) -> bool:
    """Whether float `samples` hold only whole numbers, whose median is too large for metres."""
    values = np.concatenate([stored[is_measured(stored)] for stored in samples], dtype=np.float32)
    return bool(values.size and (values == values.round()).all() and np.median(values) > PLAUSIBLE_MEDIAN_M["m"][1])


def _check_millimetres(samples: Sequence[np.ndarray], median: float, name: object) -> None:
    masks = map(is_measured, samples)
    images = [(mask, stored[mask]) for stored, mask in zip(samples, masks, strict=True) if mask.any()]
    if any(has_submillimetre_steps(values, mask.shape[1]) for mask, values in images):
        evidence = f"its quantisation steps suggest a finer unit, such as TUM's 5000 per metre ({median / 5000:.2f} m)"
    elif np.mean([is_outdoor_lidar(mask, values) for mask, values in images]) >= 0.5:
        evidence = f"it is sparse like LiDAR, which KITTI stores at 256 per metre ({median / 256:.2f} m)"
    elif np.mean([is_beyond_sensor_range(values) for _, values in images]) > 0.5:
        evidence = f"that is beyond an RGB-D camera's range, unlike 5000 per metre ({median / 5000:.2f} m)"
    else:
        return
    raise InputError(
        f"The depth in {name} has a median of {median / 1000:.2f} m if it is in millimetres, but {evidence}. "
        f"{DEPTH_UNIT_REMEDY}: the stored units per metre, or mm if that is right."
    )


def get_units_per_metre(unit: DepthUnit) -> float:
    return UNITS_PER_METRE[unit] if isinstance(unit, str) else unit


def subsample_measured(stored: np.ndarray) -> np.ndarray:
    """(N,) float32 valid values on a strided grid of a few thousand pixels."""
    stride = 1 + min(stored.shape) // 64
    grid = stored[::stride, ::stride]
    return grid[is_measured(grid)].astype(np.float32)


def check_frame_scale(stored: np.ndarray, unit: DepthUnit, dataset_median: float, name: object) -> None:
    """Raise if nearly all of a frame's values, divided by `unit`, are far from `dataset_median`."""
    values = subsample_measured(stored) / get_units_per_metre(unit)
    if values.size < 16:
        return
    near, median, far = np.percentile(values, [5, 50, 95]) / dataset_median
    # Integers cannot hold a coarser unit: very small values come from an occluded sensor.
    if near > MAX_FRAME_RATIO or (stored.dtype.kind == "f" and far < 1 / MAX_FRAME_RATIO):
        raise InputError(
            f"{name} has {median:.3g} times the dataset's median depth, so the dataset mixes units, such as "
            "millimetres and metres. Convert the depth files to one unit."
        )


def _unrotate_bits(stored: np.ndarray) -> np.ndarray:
    bits = stored.astype(np.uint16)
    return (bits >> 3) | (bits << 13)


def _has_rotated_bits(values: np.ndarray) -> bool:
    """SUN RGB-D rotates the three high bits, which are mostly zero indoors, into the three lowest."""
    if values.dtype.kind == "f":
        return False
    return bool(np.mean(values & 7 == 0) > 0.8 and not (values & 4).any() and len(np.unique(values)) > 16)


def _create_8_bit_error(name: object) -> InputError:
    return UnreadableFileError(
        f"The depth in {name} is 8-bit, which has no scale. Use the sensor's 16-bit files. "
        f"Or: {DEPTH_UNIT_REMEDY} to relative."
    )
