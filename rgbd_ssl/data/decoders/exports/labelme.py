"""LabelMe's JSON, one file per image. Shapes are drawn with Pillow, as LabelMe's own converters draw them."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from rgbd_ssl.data.decoders.exports.shapes import (
    ImageShapes,
    Points,
    Shape,
    ShapeExport,
    Size,
    decode_base64_mask,
    parse_points,
    parse_size,
    paste_mask,
)
from rgbd_ssl.files import contains_words, read_json

NAME = "LabelMe"
SUFFIX = ".json"
LINE_WIDTH_PX = 10
POINT_RADIUS_PX = 5
MIN_POINT_COUNTS = {
    "polygon": 3, "oriented_rectangle": 4, "rectangle": 2, "circle": 2, "line": 2, "linestrip": 2, "point": 1, "mask": 2
}  # fmt: skip


def can_parse(path: Path) -> bool:
    return contains_words(path, '"shapes"', '"imagePath"')


def parse_export(path: Path) -> ShapeExport:
    content = read_json(path)
    # Early versions state no size.
    size = parse_size(content["imageHeight"], content["imageWidth"]) if content.get("imageHeight") else None
    shapes = []
    skipped_types = set()
    for shape in content["shapes"]:
        shape_type = str(shape.get("shape_type") or "polygon")
        points = parse_points(shape["points"])
        if len(points) >= MIN_POINT_COUNTS.get(shape_type, math.inf):
            shapes.append(_parse_shape(shape, shape_type, points))
        else:
            skipped_types.add(f"{shape_type} of {len(points)} points")
    # LabelMe pairs by the file's own name; imagePath is stale once both files are renamed.
    images = [ImageShapes((path.stem, str(content["imagePath"] or "")), size, shapes)]
    return ShapeExport(images, skipped_types=frozenset(skipped_types))


def _parse_shape(shape: dict[str, Any], shape_type: str, points: Points) -> Shape:
    if shape_type == "mask":
        return Shape(str(shape["label"]), _draw_mask, (shape["mask"], points[0]))
    return Shape(str(shape["label"]), _draw_shape, (shape_type, points))


def _draw_mask(size: Size, encoded_patch: str, top_left: list[float]) -> np.ndarray:
    return paste_mask(size, decode_base64_mask(encoded_patch), round(top_left[0]), round(top_left[1]))


def _draw_shape(size: Size, shape_type: str, points: Points) -> np.ndarray:
    image = Image.new("L", size[::-1])
    canvas = ImageDraw.Draw(image)
    coordinates = np.ravel(points).tolist()
    if shape_type in ("circle", "point"):
        radius = math.dist(points[0], points[1]) if shape_type == "circle" else POINT_RADIUS_PX
        canvas.circle(points[0], radius, fill=1, outline=1)
    elif shape_type == "rectangle":
        canvas.rectangle([*np.min(points, 0), *np.max(points, 0)], fill=1, outline=1)
    elif shape_type in ("line", "linestrip"):
        canvas.line(coordinates, fill=1, width=LINE_WIDTH_PX, joint="curve")
    else:
        canvas.polygon(coordinates, fill=1, outline=1)
    return np.asarray(image, bool)
