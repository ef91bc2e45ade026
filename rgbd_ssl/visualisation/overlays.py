"""Class colours and captions drawn over an image."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

OVERLAY_OPACITY = 0.55
MIN_CAPTIONED_FRACTION = 0.005
CAPTION_STRIDE = 4


def draw_overlay(image: Tensor, predicted: Tensor, class_names: Sequence[str], colours: np.ndarray) -> Image.Image:
    """Blend class colours over a (3, H, W) uint8 image, and caption each large class near its median pixel."""
    import cv2

    class_map = predicted.numpy()
    pixels = image.permute(1, 2, 0).contiguous().numpy()
    blended = cv2.addWeighted(pixels, 1 - OVERLAY_OPACITY, colours.take(class_map, axis=0), OVERLAY_OPACITY, 0)
    overlay = Image.fromarray(blended)
    subsampled = class_map[::CAPTION_STRIDE, ::CAPTION_STRIDE]
    for class_index in np.flatnonzero(np.bincount(subsampled.ravel()) > MIN_CAPTIONED_FRACTION * subsampled.size):
        rows, columns = np.nonzero(subsampled == class_index)
        nearest = (np.abs(rows - np.median(rows)) + np.abs(columns - np.median(columns))).argmin()
        caption = _render_caption(class_names[int(class_index)])
        left = CAPTION_STRIDE * int(columns[nearest]) - caption.width // 2
        top = CAPTION_STRIDE * int(rows[nearest]) - caption.height // 2
        overlay.paste(caption, (left, top), caption)
    return overlay


@lru_cache(maxsize=1024)
def _render_caption(name: str) -> Image.Image:
    """Outlined RGBA text. Cached, because a video repeats the same captions in every frame."""
    text = " ".join(name.split())
    font = ImageFont.load_default()
    left, top, right, bottom = map(int, font.getbbox(text, stroke_width=1))
    caption = Image.new("RGBA", (right - left, bottom - top))
    ImageDraw.Draw(caption).text((-left, -top), text, "white", font, stroke_width=1, stroke_fill="black")
    return caption
