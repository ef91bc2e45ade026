"""Depth files to metres."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.decoders.arrays import Source, read_array
from rgbd_ssl.data.decoders.stated_units import StatedUnit, find_stated_units
from rgbd_ssl.data.decoders.units import (
    DEPTH_UNIT_REMEDY,
    PLAUSIBLE_MEDIAN_M,
    DepthUnit,
    convert_to_metres,
    describe_unit,
    get_units_per_metre,
    infer_unit,
    parse_unit,
    subsample_indices,
    subsample_measured,
)
from rgbd_ssl.errors import InputError, UnreadableFileError
from rgbd_ssl.files import PathLike
from rgbd_ssl.geometry.resize import ASPECT_TOLERANCE, resize_nearest

DEPTH_KEYS = ("depth", "depths", "depth_map", "dataset")
STATED_MEDIAN_RANGE_M = (0.02, 1000.0)


def read_depth(path: PathLike, unit: DepthUnit | None = None) -> Tensor:
    """(H, W) float32 metres, 0 where unmeasured.

    `unit` is "mm", "cm", "m", "sun", "relative" or stored units per metre. Without it, a scale stated beside or
    above the file applies. Failing that, integers are millimetres and floats metres, and values that contradict
    this default raise a `ValueError`.
    """
    unit = parse_unit(unit)
    path = Path(path)
    stored = read_stored_depth(path)
    if unit is None:
        stated_unit = find_stated_units(path.parent, [""]).get("")
        unit = stated_unit.unit if stated_unit and is_applicable(stated_unit, [stored]) else infer_unit([stored], path)
    return torch.from_numpy(convert_to_metres(stored, unit, path))


def is_applicable(stated_unit: StatedUnit, samples: Sequence[np.ndarray]) -> bool:
    """False for floats already converted to metres from the stated sensor unit. Raises on other contradictions."""
    medians = [np.median(values) for values in map(subsample_measured, samples) if values.size]
    if not medians or stated_unit.unit in ("relative", "sun") or samples[0].dtype.itemsize == 1:
        return True
    median = float(np.median(medians))
    median_m = median / get_units_per_metre(stated_unit.unit)
    low, high = PLAUSIBLE_MEDIAN_M["m"]
    is_float = all(stored.dtype.kind == "f" for stored in samples)
    if is_float and stated_unit.unit != "m" and low <= median <= high and median_m < PLAUSIBLE_MEDIAN_M["mm"][0]:
        return False
    if STATED_MEDIAN_RANGE_M[0] <= median_m <= STATED_MEDIAN_RANGE_M[1]:
        return True
    raise InputError(
        f"{stated_unit.path} states the depth unit {describe_unit(stated_unit.unit)}, which gives an implausible "
        f"median of {median_m:g} m. Correct the file. Or: {DEPTH_UNIT_REMEDY}."
    )


def read_samples[Sample](read_stored: Callable[[int], Sample], indices: Sequence[int]) -> dict[int, Sample]:
    """The readable depth images or frames, by index, in an even subsample of `indices`. Raises if none is readable."""
    samples = {}
    errors = []
    for offset in subsample_indices(len(indices)):
        index = indices[offset]
        try:
            samples[index] = read_stored(index)
        except UnreadableFileError as error:
            errors.append(error)
    if errors and not samples:
        raise errors[0]
    return samples


def read_stored_depth(source: Source) -> np.ndarray:
    return extract_single_channel(read_array(source, DEPTH_KEYS), source)


def extract_single_channel(array: np.ndarray, name: object) -> np.ndarray:
    """(H, W) depth from `array`, whose colour channels, if it has any, must be identical."""
    if array.ndim == 2:
        return array
    first_channel = array[..., 0]
    other_channels = range(1, 3 if array.shape[2] > 2 else 1)
    if not all(np.array_equal(first_channel, array[..., channel], equal_nan=True) for channel in other_channels):
        raise UnreadableFileError(
            f"{name} is a colour-mapped visualisation of depth, from which distances cannot be recovered. "
            "Use the sensor's raw 16-bit or float depth."
        )
    return first_channel


def align_to_colour(values: Tensor, size: tuple[int, int], name: object) -> Tensor:
    """Resize (..., H, W) depth or labels to the colour image's `size` (height, width). The aspect ratios must match."""
    height, width = values.shape[-2:]
    if abs(height * size[1] / (width * size[0]) - 1) > ASPECT_TOLERANCE:
        raise UnreadableFileError(
            f"{name} is {width}×{height} but its colour image is {size[1]}×{size[0]}: the aspect ratios "
            "differ. Register it to the colour camera, and give both the same orientation."
        )
    return resize_nearest(values, size)
