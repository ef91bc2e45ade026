"""A segmenter's or a detector's prediction for one frame in memory."""

from typing import Any, Literal, overload

from rgbd_ssl.data.decoders.units import DepthUnit
from rgbd_ssl.data.live_frames import SingleFrameDataset, create_frame
from rgbd_ssl.detection.box_prediction import BoxPrediction
from rgbd_ssl.detection.detector import Detector
from rgbd_ssl.detection.inference import detect_frames
from rgbd_ssl.encoders.provenance import check_depth_provenance
from rgbd_ssl.errors import InputError, require
from rgbd_ssl.segmentation.inference import InferenceSettings, segment_frames
from rgbd_ssl.segmentation.masks import MaskPrediction
from rgbd_ssl.segmentation.segmenter import Segmenter

type ChannelOrder = Literal["rgb", "bgr"]


@overload
def predict_frame(
    model: Segmenter,
    rgb: Any = ...,
    depth: Any = ...,
    intrinsics: Any = ...,
    *,
    depth_unit: DepthUnit | None = ...,
    channel_order: ChannelOrder = ...,
) -> MaskPrediction: ...


@overload
def predict_frame(
    model: Detector,
    rgb: Any = ...,
    depth: Any = ...,
    intrinsics: Any = ...,
    *,
    depth_unit: DepthUnit | None = ...,
    channel_order: ChannelOrder = ...,
    min_score: float = ...,
) -> BoxPrediction: ...


def predict_frame(
    model: Segmenter | Detector,
    rgb: Any = None,
    depth: Any = None,
    intrinsics: Any = None,
    *,
    depth_unit: DepthUnit | None = None,
    channel_order: ChannelOrder = "rgb",
    min_score: float = 0.5,
) -> MaskPrediction | BoxPrediction:
    """Run `model` on one frame of numpy arrays or tensors on any device. Either image may be None.

    Args:
        model: From `load_segmenter` or `load_detector`.
        rgb: (H, W, 3) or (3, H, W); uint8, or float in [0, 1].
        depth: (H, W), (H, W, 1) or (1, H, W), registered to `rgb`. Another resolution is resized to that of `rgb`.
        intrinsics: The colour camera's, in pixels: a 3×3 matrix, its 9 values, (fx, fy, cx, cy), or a file's path.
            A file that calibrates both cameras means that `depth` is raw, and registers it.
        depth_unit: Required with `depth`: "mm", "cm", "m", "relative", or stored units per metre.
        channel_order: "bgr" for OpenCV's images.
        min_score: A detector's threshold for `boxes`, the overlay and the point cloud.
    """
    if not isinstance(model, Segmenter | Detector):
        raise InputError(f"model must come from load_segmenter or load_detector, got {type(model).__name__}.")
    require(not model.training, "model is in training mode. Call model.eval() first.")
    frames = SingleFrameDataset(create_frame(rgb, depth, intrinsics, depth_unit, channel_order))
    inputs = _resolve_inputs(model, rgb is not None, depth is not None)
    if inputs != "colour":
        check_depth_provenance(model.config, frames.info, "depth_unit")
    if isinstance(model, Segmenter):
        ((frame, class_indices),) = segment_frames(model, frames, inputs, InferenceSettings())
        return MaskPrediction(frame, inputs, class_indices, model.config)
    require(intrinsics is not None, "A 3D detector needs the camera's intrinsics, got intrinsics=None.")
    require(0 <= min_score <= 1, f"min_score must be in [0, 1], got {min_score}.")
    ((frame, detections),) = detect_frames(model, frames, inputs)
    return BoxPrediction(frame, inputs, detections, model.config.class_names, min_score)


def _resolve_inputs(model: Segmenter | Detector, has_colour: bool, has_depth: bool) -> str:
    """The provided modalities that the model was trained on."""
    if has_colour and has_depth:
        return model.config.inputs
    inputs, missing_argument = ("colour", "depth") if has_colour else ("depth", "rgb")
    require(
        model.config.inputs in ("both", inputs),
        f"This {model.kind} was trained on {model.config.inputs} alone, got {missing_argument}=None.",
    )
    return inputs
