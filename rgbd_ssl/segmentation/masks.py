"""A segmenter's predictions as label files, overlays and point clouds."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from rgbd_ssl.data.decoders.labels import CLASSES_FILE, decode_colour_code, describe_label
from rgbd_ssl.data.frame import FrameDataset
from rgbd_ssl.data.parallel import run_in_threads
from rgbd_ssl.data.readers.output_directories import MASKS_HEADING, has_predicted_masks
from rgbd_ssl.errors import require
from rgbd_ssl.evaluation.frame_prediction import FramePrediction
from rgbd_ssl.evaluation.prediction_directory import (
    MASKS_DIRECTORY,
    OVERLAYS_DIRECTORY,
    replace_predictions,
    reserve_frame_path,
)
from rgbd_ssl.evaluation.prediction_media import NO_MEDIA, MediaSettings, MediaWriter
from rgbd_ssl.files import write_text
from rgbd_ssl.geometry.resize import resize_nearest
from rgbd_ssl.segmentation.config import SegmenterConfig
from rgbd_ssl.segmentation.inference import InferenceSettings, segment_frames
from rgbd_ssl.segmentation.segmenter import Segmenter
from rgbd_ssl.visualisation.images import get_class_colours, save_image
from rgbd_ssl.visualisation.overlays import draw_overlay
from rgbd_ssl.visualisation.point_clouds import PointCloud, backproject_frame

FORMAT_VERSION = 1
MAX_LABEL_VALUE = 65535
"""Larger values are colour codes."""


def get_palette(config: SegmenterConfig) -> np.ndarray:
    """(classes, 3) uint8: the colours of the training labels if they have any, or else the default palette."""
    codes = config.class_colours or config.label_values
    if max(codes) > MAX_LABEL_VALUE:
        return np.array(list(map(decode_colour_code, codes)), np.uint8)
    return get_class_colours(torch.arange(len(codes))).numpy()


def encode_mask(predicted: Tensor, config: SegmenterConfig) -> Image.Image:
    """(H, W) class indices in the format of the training labels: RGB, 16-bit or 8-bit with a palette."""
    values = np.array(config.label_values)
    colours = get_palette(config)
    if values.max() > MAX_LABEL_VALUE or (config.class_colours and values.max() > 255):
        return Image.fromarray(colours.take(predicted.numpy(), axis=0))
    if values.max() > 255:
        return Image.fromarray(values.astype(np.uint16).take(predicted.numpy()))
    image = Image.fromarray(values.astype(np.uint8).take(predicted.numpy()))
    palette = np.zeros((256, 3), np.uint8)
    palette[values] = colours
    image.putpalette(palette.tobytes())
    return image


@dataclass
class MaskPrediction(FramePrediction):
    class_indices: Tensor
    """(H, W) indices into `config.class_names`."""
    config: SegmenterConfig

    @property
    def class_names(self) -> dict[int, str]:
        return dict(zip(self.config.label_values, self.config.class_names, strict=True))

    @property
    def labels(self) -> np.ndarray:
        """(H, W) int32, with the values of the training labels."""
        return np.array(self.config.label_values, np.int32).take(self.class_indices.numpy())

    def draw_overlay(self, max_short_side: int | None = None) -> Image.Image:
        frame = self.create_background_frame(max_short_side)
        class_indices = resize_nearest(self.class_indices, frame.size)
        return draw_overlay(frame.rgb, class_indices, self.config.class_names, get_palette(self.config))

    def create_point_cloud(self, max_point_count: int | None = None) -> PointCloud:
        cloud = backproject_frame(self.frame, self.class_names, max_point_count)
        rows, columns = cloud.pixels.T
        cloud.labels = self.labels[rows, columns]
        cloud.colours = get_palette(self.config).take(self.class_indices.numpy()[rows, columns], axis=0)
        return cloud


def predict_masks(
    segmenter: Segmenter,
    frames: FrameDataset,
    output_directory: Path,
    inputs: str,
    settings: InferenceSettings,
    overlay_count: int,
    media: MediaSettings = NO_MEDIA,
) -> None:
    """Write masks/ for every frame, overlays/ for the first `overlay_count` frames, and what `media` enables."""
    config = segmenter.config
    # A dataset may keep its labels in masks/ too, and a user may adopt predictions as labels.
    masks_directory = output_directory / MASKS_DIRECTORY
    require(
        has_predicted_masks(masks_directory) or not any(masks_directory.glob("[!.]*")),
        f"{masks_directory} holds files that are no predictions. Choose another --output.",
    )
    entry_names = (MASKS_DIRECTORY, OVERLAYS_DIRECTORY, *media.entry_names)
    with (
        replace_predictions(output_directory, frames, entry_names) as staging_directory,
        MediaWriter(staging_directory, frames, media) as media_writer,
        run_in_threads() as submit,
    ):
        _write_class_list(staging_directory / MASKS_DIRECTORY / CLASSES_FILE, config)
        for index, (frame, predicted) in enumerate(segment_frames(segmenter, frames, inputs, settings)):
            mask_path = reserve_frame_path(staging_directory / MASKS_DIRECTORY, frame.id, ".png")
            submit(save_image, encode_mask(predicted, config), mask_path)
            prediction = MaskPrediction(frame, inputs, predicted, config)
            if index < overlay_count:
                overlay_path = reserve_frame_path(staging_directory / OVERLAYS_DIRECTORY, frame.id, ".jpg")
                submit(save_image, prediction.draw_overlay(), overlay_path)
            media_writer.write_prediction(prediction)
    media_writer.log_summary()


def _write_class_list(path: Path, config: SegmenterConfig) -> None:
    keys = map(describe_label, config.class_colours or config.label_values)
    lines = (f"{key} {' '.join(name.split())}\n" for key, name in zip(keys, config.class_names, strict=True))
    write_text(path, f"{MASKS_HEADING} {FORMAT_VERSION}\n{''.join(lines)}")
