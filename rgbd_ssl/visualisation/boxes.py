"""3D boxes drawn over an image, and in a bird's-eye view."""

from collections.abc import Sequence

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import Tensor

from rgbd_ssl.data.frame import Frame
from rgbd_ssl.geometry.boxes import EDGES, Boxes, project_edges
from rgbd_ssl.geometry.cameras import backproject_depth
from rgbd_ssl.visualisation.images import get_class_colours

MAX_PIXEL_COORDINATE = 20_000
"""Edges that project beyond this are skipped."""
MAX_TOP_VIEW_POINTS = 40_000
CAMERA_ROW_FRACTION = 0.97
"""The camera's row in the top view, as a fraction of the height."""


def draw_boxes(rgb: Tensor, intrinsics: Tensor, boxes: Boxes, captions: Sequence[str]) -> Image.Image:
    """Project camera-frame `boxes` onto (3, H, W) uint8 `rgb`, as wireframes with one caption each."""
    image = Image.fromarray(rgb.permute(1, 2, 0).numpy())
    _draw_edges(image, project_edges(boxes.corners(), intrinsics), boxes, captions)
    return image


def draw_top_view(frame: Frame, boxes: Boxes, image_size: int) -> Image.Image:
    """A square bird's-eye view along the camera's y axis: the point cloud, `boxes`, and a grid line every metre.

    The camera is the black dot.
    """
    stride = 1 + int((frame.depth.numel() / MAX_TOP_VIEW_POINTS) ** 0.5)
    point_map = backproject_depth(frame.depth[None], frame.resolve_intrinsics()[None])[0]
    points = point_map[::2, ::stride, ::stride].flatten(1).T  # (N, 2): x and z in metres.
    colours = frame.rgb[:, ::stride, ::stride].flatten(1).T
    corners = boxes.corners()[..., ::2]
    framed_points = corners.flatten(0, 1) if len(boxes) else points
    extent_m = 1.25 * max(0.1, float(framed_points[:, 1].max()), 2 * float(framed_points[:, 0].abs().max()))
    camera_pixel = (image_size / 2, CAMERA_ROW_FRACTION * image_size)

    def convert_to_pixels(xz: Tensor) -> Tensor:
        return xz * torch.tensor([image_size, -image_size]) / extent_m + torch.tensor(camera_pixel)

    canvas = np.full((image_size, image_size, 3), 255, np.uint8)
    pixels = convert_to_pixels(points).long()
    is_visible = ((pixels >= 0) & (pixels < image_size)).all(1) & (points[:, 1] > 0)
    for distance_m in range(1, min(int(extent_m * CAMERA_ROW_FRACTION), image_size // 8) + 1):
        canvas[int(convert_to_pixels(torch.tensor([0, distance_m]))[1])] = 225
    canvas[pixels[is_visible, 1], pixels[is_visible, 0]] = colours[is_visible].numpy()
    image = Image.fromarray(canvas)
    ImageDraw.Draw(image).circle(camera_pixel, 4, fill="black")
    _draw_edges(image, convert_to_pixels(corners)[:, torch.tensor(EDGES)], boxes, [""] * len(boxes))
    return image


def _draw_edges(image: Image.Image, edges: Tensor, boxes: Boxes, captions: Sequence[str]) -> None:
    """`edges` is (boxes, 12, 2, 2): the (x, y) pixel coordinates of each edge's endpoints."""
    draw = ImageDraw.Draw(image)
    line_width = max(1, round(image.height / 240))
    for box_edges, colour, caption in zip(edges, get_class_colours(boxes.classes).tolist(), captions, strict=True):
        lines = box_edges[(box_edges.abs() < MAX_PIXEL_COORDINATE).all((1, 2))]
        for line in lines.flatten(1).tolist():
            draw.line(line, tuple(colour), line_width)
        if len(lines) and caption:
            top_left = lines.flatten(0, 1).amin(0).clamp(min=0).tolist()
            draw.text(top_left, caption, "white", font_size=8 + 3 * line_width, stroke_width=1, stroke_fill="black")
