"""A `Frame` from a camera's arrays or tensors."""

import os
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rgbd_ssl.data.decoders.calibration import check_intrinsics, parse_intrinsics
from rgbd_ssl.data.decoders.depth import STATED_MEDIAN_RANGE_M, align_to_colour
from rgbd_ssl.data.decoders.units import DepthUnit, convert_to_metres, describe_unit, parse_unit, subsample_measured
from rgbd_ssl.data.frame import DatasetInfo, Frame, FrameDataset
from rgbd_ssl.data.readers.frame_calibration import FrameCalibration, RawFrame, read_intrinsics_option
from rgbd_ssl.errors import InputError, require

FRAME_ID = "live"
UNIT_REMEDY = 'Pass depth_unit="mm", "m", or stored units per metre (1 / depth_scale for a RealSense).'


def create_frame(rgb: Any, depth: Any, intrinsics: Any, depth_unit: DepthUnit | None, channel_order: str) -> Frame:
    """The arguments are those of `predict_frame`. The frame shares no memory with them: drivers reuse buffers."""
    require(rgb is not None or depth is not None, "rgb and depth are both None. Pass colour, depth or both.")
    require(channel_order in ("rgb", "bgr"), f"channel_order must be 'rgb' or 'bgr', got {channel_order!r}.")
    unit = parse_unit(depth_unit)
    depth_m = torch.zeros(1, 0, 0) if depth is None else _convert_depth(depth, unit)
    if rgb is None:
        colour = torch.zeros(3, *depth_m.shape[1:], dtype=torch.uint8)
    else:
        colour = _convert_colour(rgb, channel_order)
    frame = Frame(FRAME_ID, colour, depth_m, depth_kind="relative" if unit == "relative" else "metric")
    if depth is None:
        depth_m = torch.zeros(1, *frame.size)
    if isinstance(intrinsics, str | os.PathLike):
        calibration = FrameCalibration(None)
        calibration.override = read_intrinsics_option(intrinsics)
        calibration.default_reading = "registered" if rgb is None or depth is None else "stated"
        depth_m, frame.intrinsics = calibration.register_depth(RawFrame((FRAME_ID, FRAME_ID), colour, depth_m))
    elif intrinsics is not None:
        frame.intrinsics = _convert_intrinsics(intrinsics)
        check_intrinsics(frame.intrinsics, frame.size, "the argument intrinsics")
    frame.depth = align_to_colour(depth_m, frame.size, "depth")
    return frame


def _convert_to_array(values: Any, name: str) -> np.ndarray:
    if isinstance(values, Tensor):
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    array = np.asarray(values)
    require(
        array.dtype.kind in "uif" and array.size,
        f"{name} must be a non-empty numeric array or tensor, got {type(values).__name__} with dtype {array.dtype} "
        f"and shape {array.shape}.",
    )
    return array


def _move_channels_last(array: np.ndarray, channel_count: int, name: str) -> np.ndarray:
    shapes = f"(H, W, {channel_count}) or ({channel_count}, H, W)"
    require(
        array.ndim == 3 and channel_count in array.shape[::2],
        f"{name} must have the shape {'(H, W), ' if channel_count == 1 else ''}{shapes}, got {array.shape}.",
    )
    require(array.shape[0] != array.shape[2], f"{name} has the shape {array.shape}, which could be either {shapes}.")
    return np.moveaxis(array, 0, 2) if array.shape[0] == channel_count else array


def _convert_colour(rgb: Any, channel_order: str) -> Tensor:
    """(3, H, W) uint8 RGB."""
    array = _move_channels_last(_convert_to_array(rgb, "rgb"), 3, "rgb")
    if array.dtype != np.uint8:
        low = array.min()
        high = array.max()
        require(
            array.dtype.kind == "f" and low > -0.01 and high < 1.01,
            f"rgb must be uint8, or float in [0, 1], got {array.dtype} values from {low:g} to {high:g}.",
        )
        array = (255 * array.clip(0, 1)).round().astype(np.uint8)
    return torch.from_numpy((array[..., ::-1] if channel_order == "bgr" else array).copy()).permute(2, 0, 1)


def _convert_depth(depth: Any, unit: DepthUnit | None) -> Tensor:
    """(1, H, W) float32 metres."""
    if unit is None:
        raise InputError(f"depth needs a unit, got depth_unit=None. {UNIT_REMEDY}")
    stored = _convert_to_array(depth, "depth")
    if stored.ndim != 2:
        stored = _move_channels_last(stored, 1, "depth")[..., 0]
    metres = convert_to_metres(stored, unit, "the argument depth")
    sample = subsample_measured(metres)
    if sample.size:
        median_m = float(np.median(sample))
        low, high = STATED_MEDIAN_RANGE_M
        # Small integers come from an occluded sensor, which must not stop a live loop.
        require(
            median_m <= high and (median_m >= low or stored.dtype.kind != "f"),
            f"depth has an implausible median of {median_m:g} m in the unit {describe_unit(unit)}. {UNIT_REMEDY}",
        )
    return torch.from_numpy(np.ascontiguousarray(metres))[None]


def _convert_intrinsics(intrinsics: Any) -> Tensor:
    values = _convert_to_array(intrinsics, "intrinsics").ravel()
    # 17 values are enough for parse_intrinsics to reject an array that is too large.
    return parse_intrinsics(" ".join(map(str, values[:17].tolist())), "The argument intrinsics")


class SingleFrameDataset(FrameDataset):
    def __init__(self, frame: Frame) -> None:
        self.frame = frame
        self.info = DatasetInfo("the frame", "arrays", depth_kind=frame.depth_kind, unit_source="specified")

    def __len__(self) -> int:
        return 1

    def read_frame(self, index: int) -> Frame:
        return self.frame

    def get_frame_id(self, index: int) -> str:
        return self.frame.id

    def get_fingerprint(self, index: int) -> str:
        return str(id(self.frame))
