"""Colour maps for depth and classes, and image file output."""

import re
from pathlib import Path

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import hsv_to_rgb
from PIL import Image, PngImagePlugin
from torch import Tensor

from rgbd_ssl.files import write_atomically


def render_depth(depth: Tensor) -> Tensor:
    """(..., 1, H, W) metres to (..., 3, H, W) uint8: near is red, far is blue and holes are black."""
    valid_mask = depth > 0
    log_depths = depth[valid_mask].log()
    subsample = log_depths[:: 1 + len(log_depths) // 100_000] if len(log_depths) else torch.zeros(1)
    near, far = subsample.quantile(torch.tensor([0.01, 0.99]))
    proximity = (far - depth.clamp(min=1e-6).log()) / (far - near).clamp(min=1e-3)
    colours = colormaps["turbo"]((0.1 + 0.85 * proximity.clamp(0, 1))[..., 0, :, :].numpy(), bytes=True)
    return torch.from_numpy(colours[..., :3]).movedim(-1, -3) * valid_mask


def get_class_colours(classes: Tensor) -> Tensor:
    """(..., 3) uint8 for class indices. Hues step by the golden ratio, which keeps any number of classes distinct."""
    index = np.arange(int(classes.max()) + 1 if classes.numel() else 1)
    hsv = np.stack([(0.08 + index * 0.618034) % 1, 0.9 - 0.3 * (index // 2 % 2), 1 - 0.15 * (index % 3)], axis=1)
    return torch.from_numpy(hsv_to_rgb(hsv) * 255).byte()[classes.long()]


def save_image(image: Image.Image, path: Path, comment: str = "") -> None:
    """`comment` is stored in the file's metadata, where `has_comment` finds it."""
    metadata = PngImagePlugin.PngInfo()
    if comment:
        metadata.add_text("comment", comment)
    with write_atomically(path) as temporary_path:
        if path.suffix.lower() in (".jpg", ".jpeg"):
            image.save(temporary_path, "jpeg", quality=90, comment=comment)
        else:
            image.save(temporary_path, "png", compress_level=1, pnginfo=metadata)


def has_comment(path: Path, comment: str) -> bool:
    try:
        with Image.open(path, formats=("png", "jpeg")) as image:
            return image.info.get("comment") in (comment, comment.encode())
    except (OSError, ValueError, Image.DecompressionBombError):
        return False


def get_image_path(directory: Path, frame_id: str, suffix: str) -> Path:
    """A path inside `directory` for any `frame_id`: empty, `.` and `..` components become underscores."""
    parts = ["_" * max(1, len(part)) if part in ("", ".", "..") else part for part in re.split(r"[/\\:]", frame_id)]
    return directory.joinpath(*parts[:-1], parts[-1] + suffix)
